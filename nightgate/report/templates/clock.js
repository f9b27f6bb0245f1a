// The page contains every time-dependent state. Show the elements whose interval includes now.
function updateVisibility() {
  const now = Date.now() / 1000;
  for (const element of document.querySelectorAll("[data-from], [data-until]")) {
    const { from = -Infinity, until = Infinity } = element.dataset;
    element.hidden = !(Number(from) < now && now <= Number(until));
  }
}
updateVisibility();
setInterval(updateVisibility, 30000);
document.addEventListener("visibilitychange", updateVisibility);
