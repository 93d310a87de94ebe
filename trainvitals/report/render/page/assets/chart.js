// One chart. uPlot lays out its axes, and its lines, areas, heat and marks are painted on them.

const HEIGHT = 210;
const TONES = ["--blue", "--orange", "--green", "--purple", "--teal", "--pink", "--olive", "--grey"];
const MARK_TONES = {
  "start-up": "--teal", validation: "--green", checkpoint: "--purple",
  ending: "--ink", finding: "--red", "not-finite": "--red",
};
const TIME_GAPS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800]
  .concat([1, 2, 3, 6, 12, 24, 48, 120, 240, 720, 2400, 24000].map((hours) => hours * 3600));
const COUNT_GAPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9].flatMap((gap) => [gap, 2 * gap, 5 * gap]);
const FONT = '11px system-ui, -apple-system, "Segoe UI", sans-serif';
const PIXELS_A_POINT = 3;
const FEW_POINTS = 30;
const GAP_FACTOR = 8; // times the usual time between readings

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

class Chart {
  constructor(data, parent) {
    Object.assign(this, { style: "line", from_zero: true, findings: [] }, data);
    this.heat = this.style === "heat";
    this.ofSteps = this.id === "step_time" || this.id.startsWith("rank:");
    this.figure = element(parent, "figure", "card");
    element(this.figure, "h2", "", this.title);
    for (const finding of this.findings) element(this.figure, "p", "named", finding);
    if (this.note) element(this.figure, "p", "aside", this.note);
    this.frame = element(this.figure, "div", "frame");
    this.frame.tabIndex = 0;
    this.frame.setAttribute("role", "application");
    this.frame.setAttribute("aria-label", `Chart of ${this.title}`);
    this.frame.setAttribute("aria-describedby", "hint");
    this.legend = element(this.figure, "ul", "legend");
  }

  toneOf(line) {
    if (line.named && this.style !== "stack") return "--red";
    const index = line.tone ?? this.lines.indexOf(line);
    // Beside a line in red, orange would look named too.
    const crowded = index === 1 && this.style !== "stack" && this.lines.some((other) => other.named);
    return crowded ? "--teal" : TONES[index % TONES.length];
  }

  mount() {
    const axis = (more) => ({
      stroke: () => colour("--faint"),
      grid: { stroke: () => colour("--edge"), width: 1 },
      ticks: { show: false },
      font: FONT,
      labelFont: FONT,
      labelSize: 16,
      ...more,
    });
    this.measure(this.frame.clientWidth);
    const steps = stepStrokes.length > 0;
    const along = axis({
      size: steps ? 34 : 22,
      space: () => (view.axis === "time" && view.max > 3600 && view.max - view.min < view.max / 20 ? 110 : 58),
      incrs: () => (view.axis === "time" ? TIME_GAPS : COUNT_GAPS),
      label: () => (view.axis === "step" ? "step" : steps ? "run time, and the step then" : "run time"),
      values: (_, ticks, __, ___, gap) => (this.ticks = this.placeLabels(ticks, gap)),
    });
    const up = this.heat
      ? axis({ size: this.rowLabelWidth(), splits: () => this.labelledRows(), grid: { show: false },
               values: (_, rows) => rows.map((row) => this.lines[Math.floor(row)].label) })
      : axis({
          space: 28,
          size: (_, labels) => 10 + 6.5 * Math.max(6, ...(labels ?? []).map((label) => label.length)),
          label: () => this.scale[1] || (this.id === "host:cpus" ? "CPUs" : "value"),
          values: (_, ticks, __, ___, gap) => (this.valueTicks = spellTicks(ticks, gap, this.scale[0])),
        });
    const options = {
      width: this.frame.clientWidth,
      height: HEIGHT,
      padding: [16, 22, 0, 0],
      series: [{}, { paths: () => null, points: { show: false } }],
      scales: {
        x: { time: false, range: () => [view.min, view.max] },
        y: this.heat ? { range: () => [0, this.lines.length], dir: -1 } : { range: () => this.range },
      },
      axes: [along, up],
      legend: { show: false },
      cursor: { show: false },
      hooks: { draw: [(plot) => this.paint(plot)] },
    };
    this.plot = new uPlot(options, [[0, 1], [0, 1]], this.frame);
    this.cursor = element(this.plot.over, "i", "cursor");
    this.pin = element(this.plot.over, "i", "pin");
    this.selection = element(this.plot.over, "i", "selection");
  }

  placeLabels(ticks, gap) {
    if (view.axis === "step") return spellTicks(ticks, gap);
    const steps = ticks.map(stepAt);
    return ticks.map((tick, index) => {
      const told = steps[index] != null && steps[index] !== steps[index - 1];
      return spellElapsed(tick, gap) + (told ? `\n${steps[index].toLocaleString("en-US")}` : "");
    });
  }

  rowLabelWidth() {
    return Math.min(14 + 6 * Math.max(...this.lines.map((line) => line.label.length)), 130);
  }

  labelledRows() {
    const every = Math.ceil(this.lines.length / 10);
    const named = this.lines.flatMap((line, row) => (line.named ? [row] : []));
    const clear = (row) => row % every === 0 && named.every((other) => Math.abs(other - row) >= every);
    return [...this.lines.keys()].filter((row) => named.includes(row) || clear(row)).map((row) => row + 0.5);
  }

  // Works out what is in view, and the range of values that it needs.
  measure(width) {
    const most = Math.max(width / PIXELS_A_POINT, 40);
    this.shown = this.lines.map((line) => line.strokes.map((stroke) => inView(stroke, most)));
    if (this.style === "stack") this.stack();
    const cells = this.shown.flat(2);
    const inside = cells.filter((cell) => view.min <= place(cell) && place(cell) <= view.max);
    const exact = this.style === "line" && !comparing;
    let [low, high] = [Infinity, -Infinity];
    for (const cell of inside.length > 2 ? inside : cells) {
      low = Math.min(low, exact ? cell.low.value : cell.value);
      high = Math.max(high, exact ? cell.high.value : cell.top ?? cell.value);
    }
    if (low > high) [low, high] = [0, 1];
    // A limit far above the readings would flatten them, so then it is only named.
    const near = this.limit && (this.findings.length > 0 || high > this.limit / 4);
    const pad = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
    high = Math.max(high, this.least_top ?? -Infinity);
    // A scale of colours that is too narrow would make noise look like trouble.
    const coldest = this.unit === "s" || this.limit ? 0 : Math.min(low, 0.8 * high);
    if (this.heat) this.range = this.unit === "%" ? [0, 100] : [coldest, Math.max(high, this.limit ?? 0)];
    else if (!this.from_zero) this.range = [low - pad, high + pad];
    else this.range = [0, this.unit === "%" ? 103 : Math.max(high, near ? this.limit : 0) * 1.06 || 1];
    this.scale = scaleFor(this.unit, this.range[1]);
  }

  stack() {
    this.shown.forEach((strokes, index) => {
      for (const cell of strokes.flat()) {
        const below = this.shown.slice(0, index).map((own) => cellAt(own, place(cell), true)?.value ?? 0);
        cell.top = below.reduce((sum, value) => sum + value, cell.value);
      }
    });
  }

  redraw(width = this.frame.clientWidth) {
    this.measure(width);
    this.plot.batch(() => {
      if (width !== this.plot.width) this.plot.setSize({ width, height: HEIGHT });
      this.plot.setData([[view.min, view.max], this.range]);
    });
    this.point();
  }

  paint(plot) {
    const { ctx, bbox } = plot;
    const pen = {
      ctx, bbox, dot: uPlot.pxRatio,
      x: (at) => plot.valToPos(at, "x", true),
      y: (value) => plot.valToPos(value, "y", true),
    };
    const layer = (paint, top = bbox.top) => {
      ctx.save();
      ctx.beginPath();
      ctx.rect(bbox.left - 3 * pen.dot, top, bbox.width + 6 * pen.dot, bbox.top + bbox.height + 2 * pen.dot - top);
      ctx.clip();
      ctx.font = FONT.replace("11px", `${11 * pen.dot}px`);
      ctx.lineJoin = "round";
      paint.call(this, pen);
      ctx.restore();
    };
    layer({ heat: this.paintHeat, stack: this.paintStack }[this.style] ?? this.paintLines);
    layer(this.paintLimit, 0);
    layer(this.paintMarks, 0);
  }

  // With `held`, a value stands for the time since the point before it, as a step's length does.
  trace({ ctx, x, y }, points, held, value = (point) => point.value) {
    ctx.beginPath();
    points.forEach((point, index) => {
      if (held) ctx.lineTo(x(index ? place(points[index - 1]) : beginningOf(point)), y(value(point)));
      ctx.lineTo(x(place(point)), y(value(point)));
    });
  }

  // A line is not drawn across a stretch in which nothing of its kind was read.
  unbroken(cells, { x, dot }) {
    if (this.style !== "line" || comparing || cells.length < 2) return [cells];
    const gaps = cells.slice(1).map((cell, index) => cell.time - cells[index].time);
    const usual = [...gaps].sort((a, b) => a - b)[gaps.length >> 1];
    const validating = (from, to) =>
      drawing.marks.some(({ kind, start, end }) => kind === "validation" && from < (start + end) / 2 && (start + end) / 2 < to);
    const pieces = [[cells[0]]];
    gaps.forEach((gap, index) => {
      const [from, to] = [cells[index].time, cells[index + 1].time];
      const wide = x(to) - x(from) > 2.5 * PIXELS_A_POINT * dot;
      if (wide && (this.ofSteps ? validating(from, to) : gap > GAP_FACTOR * usual)) pieces.push([]);
      pieces.at(-1).push(cells[index + 1]);
    });
    return pieces;
  }

  paintLines(pen) {
    const { ctx, x, y, dot } = pen;
    const order = [...this.lines.keys()].sort((a, b) => !!this.lines[a].named - !!this.lines[b].named);
    const chosen = this.lines.some((line) => line.chosen);
    for (const index of order) {
      const line = this.lines[index];
      ctx.strokeStyle = ctx.fillStyle = colour(this.toneOf(line));
      const few = this.style === "line" && this.shown[index].flat().length < FEW_POINTS;
      for (const cells of this.shown[index].flatMap((own) => this.unbroken(own, pen))) {
        if (this.style === "line" && !comparing) {
          const readings = cells.flatMap(({ low, high }) => (low.time <= high.time ? [low, high] : [high, low]));
          Object.assign(ctx, { globalAlpha: 0.4, lineWidth: dot });
          this.trace(pen, readings, this.ofSteps);
          ctx.stroke();
        }
        ctx.globalAlpha = chosen && !line.chosen ? 0.15 : 1;
        ctx.lineWidth = (line.named || line.chosen ? 2.2 : 1.5) * dot;
        this.trace(pen, cells, this.style === "level" || (this.ofSteps && !comparing));
        ctx.stroke();
        for (const cell of few || cells.length === 1 ? cells : []) {
          ctx.beginPath();
          ctx.arc(x(place(cell)), y(cell.value), 2.2 * dot, 0, 2 * Math.PI);
          ctx.fill();
        }
      }
    }
  }

  paintStack(pen) {
    const { ctx, x, y } = pen;
    for (const index of [...this.lines.keys()].reverse()) {
      ctx.fillStyle = colour(this.toneOf(this.lines[index]));
      for (const cells of this.shown[index].filter((own) => own.length)) {
        this.trace(pen, cells, true, (cell) => cell.top);
        ctx.lineTo(x(place(cells.at(-1))), y(0));
        ctx.lineTo(x(beginningOf(cells[0])), y(0));
        ctx.fill();
      }
    }
    // No training step ran during validation, so the areas are not drawn across it.
    ctx.fillStyle = colour("--card");
    for (const { start, end } of drawing.marks.filter((mark) => mark.kind === "validation")) {
      ctx.fillRect(x(start), pen.bbox.top, x(end) - x(start), pen.bbox.height);
    }
  }

  paintHeat({ ctx, x, y, dot, bbox }) {
    const [low, high] = this.range;
    const [cold, hot] = ["--cold", "--hot"].map((name) => colour(name).match(/\w\w/g).map((hex) => parseInt(hex, 16)));
    const patches = this.shown.flatMap((strokes, row) =>
      strokes.flatMap((cells) => cells.map((cell, index) => ({ row, cell, from: cells[index - 1] ?? cell }))),
    );
    // Where rows are thinner than a pixel, the highest value is the one that shows.
    for (const { row, cell, from } of patches.sort((a, b) => a.cell.value - b.cell.value)) {
      const share = high > low ? Math.min(Math.max((cell.value - low) / (high - low), 0), 1) : 0.5;
      ctx.fillStyle = `rgb(${cold.map((part, at) => Math.round(part + (hot[at] - part) * share))})`;
      const [left, top] = [Math.floor(x(place(from))), Math.floor(y(row))];
      const gap = this.lines.length <= 16 ? dot : 0;
      ctx.fillRect(left, top, Math.max(Math.floor(x(place(cell))) - left, dot), Math.max(Math.floor(y(row + 1)) - top - gap, dot));
    }
    Object.assign(ctx, { strokeStyle: colour("--red"), lineWidth: 1.5 * dot });
    this.lines.forEach((line, row) => {
      const height = Math.max(y(row + 1) - y(row), 5 * dot);
      if (line.named) ctx.strokeRect(bbox.left - dot, y(row + 0.5) - height / 2, bbox.width + 2 * dot, height);
    });
  }

  paintLimit({ ctx, y, dot, bbox }) {
    if (!this.limit || this.heat || this.limit > this.range[1]) return;
    ctx.strokeStyle = ctx.fillStyle = colour(this.findings.length ? "--red" : "--faint");
    ctx.lineWidth = dot;
    ctx.setLineDash([5 * dot, 4 * dot]);
    ctx.beginPath();
    ctx.moveTo(bbox.left, y(this.limit));
    ctx.lineTo(bbox.left + bbox.width, y(this.limit));
    ctx.stroke();
  }

  visibleMarks() {
    const marks = view.axis === "time" ? [...drawing.marks, ...this.marks] : this.marks;
    return marks
      .map((mark) => (view.axis === "time" ? mark : { ...mark, start: mark.step, end: mark.step }))
      .filter(({ start, end }) => start <= view.max && (end ?? start) >= view.min);
  }

  paintMarks({ ctx, x, dot, bbox }) {
    const taken = [];
    const marks = this.visibleMarks();
    for (const { kind, label, start, end } of marks.reverse()) {
      const [left, right] = [x(start), x(end ?? start)];
      ctx.fillStyle = ctx.strokeStyle = colour(MARK_TONES[kind]);
      if (kind === "ending" || kind === "finding") {
        Object.assign(ctx, { globalAlpha: 0.85, lineWidth: dot });
        ctx.setLineDash(kind === "ending" ? [2 * dot, 2 * dot] : []);
        ctx.beginPath();
        ctx.moveTo(left, bbox.top - 3 * dot);
        ctx.lineTo(left, bbox.top + bbox.height);
        ctx.stroke();
      } else {
        ctx.globalAlpha = this.heat ? 0 : 0.12;
        ctx.fillRect(left, bbox.top, right - left, bbox.height);
        ctx.globalAlpha = 1;
        const height = (kind === "not-finite" ? 8 : 3) * dot;
        ctx.fillRect(left - dot, bbox.top - 3 * dot, right - left + 2 * dot, height);
        if (kind !== "not-finite" || start !== marks.findLast((mark) => mark.kind === kind).start) continue;
      }
      const width = ctx.measureText(label).width;
      const at = Math.min(Math.max(kind === "ending" ? left - width : left, bbox.left), bbox.left + bbox.width - width);
      if (taken.some(([from, to]) => at < to + 8 * dot && from < at + width + 8 * dot)) continue;
      taken.push([at, at + width]);
      Object.assign(ctx, { globalAlpha: 1, textAlign: "left", textBaseline: "bottom" });
      ctx.fillText(label, at, bbox.top - 4 * dot);
    }
  }

  // What each line read at a place. A heat map gives its extremes and the rows that are named.
  valuesAt(at) {
    const held = this.style !== "line" || this.ofSteps;
    const training = this.ofSteps || this.style === "stack";
    if (training && drawing.marks.some(({ kind, start, end }) => kind === "validation" && start < at && at < end)) return [];
    const batch = batchAt(at);
    if (batch && this.id === "step_time") return [{ line: this.lines[0], value: batch[2] }];
    if (batch && this.style === "stack") {
      return this.lines.map((line) => ({ line, value: batch[3 + drawing.batch_parts.indexOf(line.label)] }))
        .filter(({ value }) => value != null);
    }
    // A level's weight is its time, so the step time tells whether it stands for several steps.
    const several = (cell) => (this.style === "level" ? cellAt(stepStrokes, at, true) : cell)?.weight > 1;
    const found = this.lines.flatMap((line, index) => {
      const cell = cellAt(line.strokes, at, held);
      const exact = cell && [cell.low, cell.high].find((reading) => reading !== cell && place(reading) === at);
      return cell ? [{ line, value: (exact ?? cell).value, mean: !exact && several(cell) }] : [];
    });
    if (!this.heat) return found;
    const ends = [least(found, ({ value }) => value), least(found, ({ value }) => -value)];
    return found.filter((each) => ends.includes(each) || each.line.named || each.line === this.pointed);
  }

  spellValue({ value, mean }) {
    return (mean ? "≈" : "") + spell(value, this.unit);
  }

  // Moves the cursor and the pin, and gives the values under them in the legend.
  point() {
    for (const [bar, at] of [[this.cursor, view.cursor], [this.pin, view.pinned?.at]]) {
      bar.hidden = at == null || at < view.min || at > view.max;
      bar.style.left = `${(100 * (at - view.min)) / (view.max - view.min)}%`;
    }
    const at = view.cursor ?? view.pinned?.at;
    const values = at == null ? [] : this.valuesAt(at);
    this.legend.replaceChildren();
    if (this.heat) {
      const item = element(this.legend, "li", "", spell(this.range[0], this.unit));
      element(item, "i", "ramp");
      item.append(spell(this.range[1], this.unit));
    }
    const chosen = this.lines.filter((line) => line.chosen);
    const listed = this.heat ? values.map(({ line }) => line) : chosen.length || this.lines.length > TONES.length ? chosen : this.lines;
    for (const line of listed.slice(0, TONES.length)) {
      const item = element(this.legend, "li");
      if (!this.heat) element(item, "i").style.background = `var(${this.toneOf(line)})`;
      item.append(`${line.label} `);
      const found = values.find((each) => each.line === line);
      if (found) element(item, "b", "", this.spellValue(found));
    }
    if (this.limit) element(this.legend, "li", "limit", `limit ${spell(this.limit, this.unit)}`);
  }

  // The single readings in view, each with its line.
  readings() {
    return this.lines.flatMap((line, row) =>
      line.strokes.flat().flatMap(({ low, high }) => (low === high ? [low] : [low, high]))
        .filter((reading) => view.min <= place(reading) && place(reading) <= view.max)
        .map((reading) => ({ ...reading, line, row })),
    );
  }
}
