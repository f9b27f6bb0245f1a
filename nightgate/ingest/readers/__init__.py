"""Reads export files into Arrow batches.

`base.FileReader` is the interface, and `formats.open_readers` selects the implementation:

- `delimited`: CSV and TSV, with `dialect`, `quoting`, `stray_quotes` and `substitution`;
- `json_lines`: JSON Lines, with `spool`;
- `parquet`: Parquet, with `parquet_types`;
- `workbook`: xlsx, with `sheet_xml` and `sheet_values`;
- `arrow`: a table in memory.

`header_detection` locates the header of a CSV file or a sheet. `row_audit` finds rows that are
not data, with `totals` and `footers`.
"""
