// Return a message for each clipped, overlapping or overflowing element, and for each broken link.
() => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  const errors = [], page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) errors.push("the page scrolls horizontally");
  const doOverlap = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.5 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.5;

  for (const svg of document.querySelectorAll("svg")) {
    if (!svg.checkVisibility()) continue;
    const bounds = svg.getBoundingClientRect(), panel = svg.parentElement.ariaLabel;
    const labels = [...svg.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
    labels.forEach(([name, box], i) => {
      if (Math.min(box.left - bounds.left, box.top - bounds.top, bounds.right - box.right, bounds.bottom - box.bottom) < -1)
        errors.push(`${panel}: "${name}" is clipped`);
      if (Math.max(box.width, box.height) < 10) errors.push(`${panel}: "${name}" is too small to read`);
      for (const [other, otherBox] of labels.slice(0, i))
        if (doOverlap(box, otherBox)) errors.push(`${panel}: "${name}" overlaps "${other}"`);
    });
  }

  const blocks = [...document.querySelectorAll("h1, h2, h3, summary, .panel, .caption, .subject, .answer, .card, .scroll")]
    .filter(block => block.checkVisibility());
  const boxes = blocks.map(block => block.getBoundingClientRect());
  blocks.forEach((block, i) => {
    const name = block.textContent.trim().slice(0, 40);
    if (!block.matches(".scroll") && block.scrollWidth > block.clientWidth + 1) errors.push(`"${name}" overflows`);
    for (let j = 0; j < i; j++)
      if (doOverlap(boxes[i], boxes[j]) && !blocks[j].contains(block)) errors.push(`"${name}" overlaps another block`);
  });
  for (const link of document.querySelectorAll("a"))
    if (!document.getElementById(link.hash.slice(1))) errors.push(`${link.href} has no target`);
  return errors;
}
