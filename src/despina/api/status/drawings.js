"use strict";
// Plots and graphs, in SVG. The server's text only ever becomes text nodes.

const HISTORY_S = 120;
const SHAPES = new Set(["svg", "g", "path", "rect", "text", "title"]);

function make(tag, attributes = {}, ...children) {
  const element = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);

// Changes only what differs, so that the reader's selection and scrolling stay as they are.
function update(parent, ...wanted) {
  wanted.forEach((child, index) => {
    const [old, fresh] = [parent.childNodes[index], typeof child === "string" ? new Text(child) : child];
    if (!old) return parent.append(fresh);
    if (old.isEqualNode(fresh)) return;
    if (old.nodeName !== fresh.nodeName || old instanceof Text) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const {name, value} of fresh.attributes) old.setAttribute(name, value);
    update(old, ...fresh.childNodes);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const number = (value) =>
  Number.isFinite(value) ? value.toLocaleString("en", {maximumFractionDigits: value < 10 ? 1 : 0}) : "–";
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

// `series` maps a label to a key of the points. A value that is not finite leaves a gap.
function plot(title, series, points, leastTop = 1) {
  const [width, height, now] = [260, 90, points.at(-1)?.time];
  const values = Object.values(series).flatMap((key) => points.map((point) => point[key]));
  const highest = Math.max(leastTop, ...values.filter(Number.isFinite));
  const unit = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / unit) * unit;
  const [legend, lines] = [[], []];
  Object.entries(series).forEach(([label, key], index) => {
    const style = {class: ["first", "second"][index]};
    const shown = points.filter((point) => Number.isFinite(point[key]));
    const steps = shown.map((point, at) => {
      const move = at && point.time - shown[at - 1].time < 5 ? "L" : "M";
      const x = width * (1 - (now - point.time) / HISTORY_S);
      return `${move}${x},${height - 1 - ((height - 16) * point[key]) / top} h0.5`;
    });
    legend.push(make("span", style, `${label} ${number(shown.at(-1)?.[key])}`));
    lines.push(make("path", {...style, d: steps.join(" ")}));
  });
  const grid = make("path", {class: "grid", d: `M0,15H${width} M0,${height - 1}H${width}`});
  const scale = make("text", {class: "muted", y: 11}, number(top));
  const frame = {viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title};
  const picture = make("svg", frame, grid, scale, ...lines);
  return make("div", {class: "card"}, make("h2", {}, title), make("p", {}, ...legend), picture);
}

// A node has a `title`, a `note`, `ready`, and `after`: for each arrow to it, [node, hint, dashed].
function graph(title, note, nodes) {
  const [width, height, across, down] = [146, 46, 180, 62];
  const [depths, filled, places] = [new Map(), [], new Map()];
  const depth = (node) => {
    if (!depths.has(node)) depths.set(node, Math.max(0, ...node.after.map(([from]) => depth(from) + 1)));
    return depths.get(node);
  };
  for (const node of nodes) {
    const column = depth(node);
    filled[column] = (filled[column] ?? 0) + 1;
    places.set(node, [column * across + 1, (filled[column] - 1) * down + 22]);
  }
  const arrows = nodes.flatMap((node) =>
    node.after.map(([from, hint, dashed]) => {
      const [[x0, y0], [x, y]] = [places.get(from), places.get(node)];
      const [start, middle] = [`M${x0 + width},${y0 + height / 2}`, y + height / 2];
      const route = depth(node) > depth(from) + 1 // It passes over the columns between.
        ? `M${x0 + width / 2},${y0} q0,-14 30,-14 H${x + width / 2 - 30} q30,0 30,14 m-4,-6 l4,6 l4,-6`
        : `${start} C${x - 17},${y0 + height / 2} ${x - 17},${middle} ${x},${middle} m-6,-4 l6,4 l-6,4`;
      return make("path", {class: dashed ? "muted streams" : "muted", d: route}, make("title", {}, hint));
    }),
  );
  const boxes = nodes.map((node) =>
    make(
      "g",
      {class: node.ready ? "first" : "bad", transform: `translate(${places.get(node)})`},
      make("title", {}, node.title),
      make("rect", {width, height, rx: 6}),
      make("text", {x: 9, y: 19}, clipped(node.title, 19)),
      make("text", {x: 9, y: 36, class: "muted"}, node.ready ? node.note : "down"),
    ),
  );
  const size = {width: (filled.length - 1) * across + width + 2, height: Math.max(...filled) * down + 10};
  const heading = make("h2", {}, `${title} `, make("small", {}, note));
  return make("section", {class: "card"}, heading, make("svg", size, ...arrows, ...boxes));
}
