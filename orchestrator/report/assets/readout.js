// Shows the value nearest to the pointer or finger. The page is complete without this script.
for (const plot of document.querySelectorAll(".plot")) {
  const points = JSON.parse(plot.dataset.readout);
  if (!points.length) continue;
  const cursor = plot.appendChild(document.createElement("div"));
  const label = plot.appendChild(document.createElement("output"));
  cursor.className = "cursor";
  const show = (event) => {
    const box = plot.getBoundingClientRect();
    const at = (100 * (event.clientX - box.left)) / box.width;
    const [percent, text] = points.reduce((a, b) => (Math.abs(b[0] - at) < Math.abs(a[0] - at) ? b : a));
    cursor.style.left = label.style.left = `${percent}%`;
    label.style.transform = `translateX(-${percent}%)`;
    label.textContent = text;
  };
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerdown", show);
}
