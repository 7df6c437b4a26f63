// The layout page. All that comes from the reader or from Python is set as text, never as HTML.
const byId = (id) => document.getElementById(id);
const [input, grid] = [byId("expression"), byId("grid")];
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
worker.onerror = () => fail("");

let shown = { expression: "", cells: [] };
let pointer = [0, 0];

function fail(reason) {
  byId("loading").hidden = true;
  byId("unavailable").hidden = false;
  console.error(reason);
}

// The worker answers in the order in which it is asked.
function ask(call, ...args) {
  const { port1, port2 } = new MessageChannel();
  worker.postMessage({ call, args }, [port2]);
  return new Promise((resolve) => {
    port1.onmessage = ({ data }) => (data.failure ? fail(data.failure) : resolve(data));
  });
}

function append(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

async function draw(expression) {
  input.value = expression;
  grid.ariaBusy = "true";
  const { error = "", facts = [], rows = [] } = await ask("draw", expression);
  const table = Object.assign(document.createElement("table"), { className: "cells" });
  const head = append(table, "tr");
  for (const label of ["", ...(rows[0] ?? []).keys()]) append(head, "th", label);
  const cells = rows.map((row, y) => {
    const line = append(table, "tr");
    append(line, "th", y);
    return row.map(([text, colour]) => {
      const cell = append(line, "td", text);
      cell.style.background = colour;
      return cell;
    });
  });
  shown = { expression, cells };
  pointer = [0, 0];
  byId("loading").hidden = true;
  byId("error").hidden = !error;
  const [reason, ...place] = error.split("\n"); // the underlining must not be wrapped
  byId("error").textContent = reason;
  byId("place").textContent = place.join("\n");
  byId("facts").textContent = facts.join("\n");
  byId("pointed").textContent = "";
  grid.replaceChildren(table);
  grid.ariaBusy = "false";
}

async function point(row, column) {
  const { expression, cells } = shown;
  if (!cells[row]?.[column]) return;
  pointer = [row, column];
  const { text, related } = await ask("point", expression, row, column);
  if (cells !== shown.cells) return;
  for (const cell of grid.querySelectorAll("td[class]")) cell.removeAttribute("class");
  for (const [y, x] of related) cells[y][x].className = "related";
  cells[row][column].className = "pointed";
  byId("pointed").textContent = text;
}

// The address holds the expression, so that a picture can be linked to.
function submit(expression) {
  draw(expression);
  history.replaceState(null, "", `?${new URLSearchParams({ layout: expression.slice(0, 1001) })}`);
}

input.form.addEventListener("submit", (event) => {
  event.preventDefault();
  submit(input.value);
});

grid.addEventListener("pointerover", ({ target }) => {
  if (target.matches("td")) point(target.parentNode.rowIndex - 1, target.cellIndex - 1);
});

grid.addEventListener("keydown", (event) => {
  const move = ARROWS[event.key];
  if (!move) return;
  event.preventDefault();
  point(pointer[0] + move[0], pointer[1] + move[1]);
  shown.cells[pointer[0]]?.[pointer[1]].scrollIntoView({ block: "nearest", inline: "nearest" });
});

for (const example of document.querySelectorAll("#examples td:first-child code")) {
  const link = Object.assign(document.createElement("a"), { href: "#calculator" });
  example.replaceWith(link);
  link.append(example);
  link.addEventListener("click", () => submit(example.textContent));
}

draw(new URLSearchParams(location.search).get("layout") ?? input.value);
