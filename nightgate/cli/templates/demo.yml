# A shop's nightly orders. Paths are relative to this file.
timezone: Europe/London
# alerts: [slack://...]          # Apprise URLs: Slack, email, a webhook and many more

references:
  customers:
    path: customers.csv
    grain: [customer_id]
    columns: {region: text}

datasets:
  orders:
    description: Every order of the day, from the shop's order system.
    export: exports/orders_{date}.csv
    due: "02:00"
    lag_days: 1                  # tonight's file is named for yesterday
    grain: [order_id]
    columns:
      order_id: text
      order_date: date
      customer_id: text
      status: text
      currency: text
      amount: decimal(18,2)
    checks:
      - {type: not_null, column: currency}
      - {type: accepted_values, column: status, values: [paid, cancelled, refunded]}
      - {type: range, column: amount, min: 0, max: 5000}
      - {type: relationships, column: customer_id, to: customers, field: customer_id, severity: warn}
      - {type: history, name: row count near recent median, metric: count(*)}
      - {type: history, name: revenue near recent median, metric: sum(amount)}

models:
  revenue_by_region:
    description: Paid orders by day and by the customer's region.
    sql: >
      SELECT order_date, coalesce(region, 'Unknown') AS region,
        count(*) AS orders, sum(amount) AS revenue
      FROM orders LEFT JOIN customers USING (customer_id)
      WHERE status = 'paid'
      GROUP BY ALL
    grain: [order_date, region]
    checks:
      - type: reconcile
        name: adds up to the paid orders
        metric: sum(revenue)
        to: orders
        reference: sum(amount)
        to_where: status = 'paid'

metrics:
  revenue:
    table: orders
    date: order_date
    versions:
      - {sql: sum(amount), effective: 2025-06-02, note: Every order.}
      - sql: sum(amount) FILTER (status = 'paid')
        effective: 2025-06-09
        note: Cancelled and refunded orders no longer count.
