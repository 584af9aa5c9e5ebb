// This runs in a page that holds reports in frames. It replaces the page with each report's measurements, as JSON.
function inspect(frame) {
  const page = frame.contentDocument;
  const all = (selector) => [...page.querySelectorAll(selector)];
  all("details").forEach((details) => (details.open = true));
  const plot = page.querySelector(".plot");
  const box = plot.getBoundingClientRect();
  plot.dispatchEvent(new PointerEvent("pointermove", { clientX: box.right }));
  const style = (element) => frame.contentWindow.getComputedStyle(element);
  const labels = all(".plot .x, .plot .y span").map((label) => label.getBoundingClientRect());
  const touch = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  return {
    text: page.body.innerText,
    overflow: page.documentElement.scrollWidth - frame.clientWidth,
    background: style(page.body).backgroundColor,
    colour: style(page.body).color,
    requests: frame.contentWindow.performance.getEntriesByType("resource").length,
    injected: all("img, b, script").length - 1,
    readout: page.querySelector("output").textContent,
    invisible: all("path").filter((path) => style(path).stroke == "none" && style(path).fill == "none").length,
    clipped: labels.filter((label) => label.left < 0).length,
    overlaps: labels.filter((a, index) => labels.slice(0, index).some((b) => touch(a, b))).length,
  };
}

addEventListener("load", () => {
  const measurements = [...document.querySelectorAll("iframe")].map(inspect);
  document.body.textContent = JSON.stringify(measurements);
});
