// The data, and the part of it that is in view.

const drawing = JSON.parse(document.getElementById("data").textContent);
const comparing = drawing.attempts.length === 0;
// `cursor` follows the pointer, and `pinned` is the moment that the reader chose.
const view = { axis: "time", min: 0, max: 1, cursor: null, pinned: null };

function cellOf([time, value, weight, step, ...extremes]) {
  const reading = (at) => ({ time: extremes[at], value: extremes[at + 1], step: extremes[at + 2] });
  const cell = { time, value, weight, step };
  return { ...cell, low: extremes.length ? reading(0) : cell, high: extremes.length ? reading(3) : cell };
}
for (const chart of drawing.charts) {
  chart.marks ??= [];
  for (const line of chart.lines) line.strokes = line.strokes.map((stroke) => stroke.map(cellOf));
}

const place = (point) => point[view.axis] ?? 0;

// The index of the first item at or after `target`, or the length if there is none.
function firstFrom(items, target, key) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

function least(items, cost) {
  let best;
  let lowest = Infinity;
  for (const item of items) {
    const own = cost(item);
    if (own < lowest) [best, lowest] = [item, own];
  }
  return best;
}

function wholeSpan() {
  if (view.axis === "time") return [0, drawing.span_s || 1];
  const strokes = drawing.charts.flatMap((chart) => chart.lines.flatMap((line) => line.strokes));
  return [0, strokes.reduce((most, stroke) => Math.max(most, place(stroke.at(-1))), 1)];
}

// The cells in view, and one on either side, merged until there are at most `most` across the view.
function inView(stroke, most) {
  const start = Math.max(firstFrom(stroke, view.min, place) - 1, 0);
  const cells = stroke.slice(start, firstFrom(stroke, view.max, place) + 1);
  if (!cells.length || place(cells[0]) > view.max || place(cells.at(-1)) < view.min) return [];
  const width = (view.max - view.min) / most;
  const merged = [];
  for (const cell of cells) {
    const last = merged.at(-1);
    if (!last || Math.floor(place(last) / width) !== Math.floor(place(cell) / width)) {
      merged.push({ ...cell });
      continue;
    }
    const weight = last.weight + cell.weight;
    last.value = (last.value * last.weight + cell.value * cell.weight) / weight;
    Object.assign(last, { weight, time: cell.time, step: cell.step });
    if (cell.low.value < last.low.value) last.low = cell.low;
    if (cell.high.value > last.high.value) last.high = cell.high;
  }
  return merged;
}

// The cell that a line had at a place, if the line had begun and not yet ended.
function cellAt(strokes, at, held) {
  const slack = (view.max - view.min) / 150;
  const covering = (margin) =>
    strokes.findLast((own) => own.length && place(own[0]) - margin <= at && at <= place(own.at(-1)) + margin);
  const stroke = covering(0) ?? covering(slack);
  if (!stroke) return undefined;
  const after = Math.min(firstFrom(stroke, at, place), stroke.length - 1);
  if (held) return stroke[after];
  return least(stroke.slice(Math.max(after - 1, 0), after + 1), (cell) => Math.abs(place(cell) - at));
}

const stepStrokes = (drawing.charts.find((chart) => chart.id === drawing.steps_from)?.lines[0]?.strokes ?? [])
  .map((stroke) => stroke.filter((cell) => cell.step != null))
  .filter((stroke) => stroke.length);

function batchAt(time) {
  const batch = drawing.batches[firstFrom(drawing.batches, time, ([end]) => end)];
  return batch && batch[0] - batch[2] <= time ? batch : null;
}

// Where the steps that end at a point began, for a point that has none before it.
function beginningOf(point) {
  const steps = drawing.steps_from === "step_time" && cellAt(stepStrokes, point.time, true);
  return steps && steps.time === point.time ? point.time - steps.value * steps.weight : place(point);
}

const attemptAt = (time) => drawing.attempts.find(({ start, end }) => start <= time && time <= end);

// The step that was under way. Inside a cell of several steps, it is interpolated.
function stepAt(time) {
  const attempt = attemptAt(time);
  const own = attempt ? stepStrokes.filter((stroke) => attemptAt(stroke[0].time) === attempt) : [];
  const stroke = own.find((cells) => time <= cells.at(-1).time) ?? own.at(-1);
  if (!stroke) return null;
  const index = firstFrom(stroke, time, (cell) => cell.time);
  const [before, after] = [stroke[index - 1], stroke[index]];
  if (!after) return before.step;
  if (after.weight === 1) return after.step;
  if (!before) return Math.min(after.low.step, after.high.step, Math.max(after.step - after.weight + 1, 0));
  return Math.ceil(before.step + ((after.step - before.step) * (time - before.time)) / (after.time - before.time));
}

// When a step ended, in the last attempt that ran it.
function timeOfStep(step) {
  const stroke = stepStrokes.findLast((own) => own[0].step - own[0].weight < step && step <= own.at(-1).step);
  if (!stroke) return null;
  const index = firstFrom(stroke, step, (cell) => cell.step);
  const [before, after] = [stroke[index - 1], stroke[index]];
  const kept = drawing.batches.find(([end, own]) => own === step && end <= after.time && end > (before?.time ?? 0));
  if (kept || !before) return kept ? kept[0] : after.time;
  return before.time + ((after.time - before.time) * (step - before.step)) / (after.step - before.step);
}
