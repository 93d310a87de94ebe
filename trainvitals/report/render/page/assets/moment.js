// The panel that says what happened at the moment which the reader chose.

const panel = document.getElementById("moment");

function describeBatch([, step, length, ...parts]) {
  const told = parts.flatMap((part, index) => (part ? [`${drawing.batch_parts[index]} ${spell(part, "s")}`] : []));
  return `Step ${step} took ${spell(length, "s")}: ${told.join(", ")}.`;
}

function describeMoment({ at, step }, charts) {
  const body = panel.lastElementChild;
  body.replaceChildren();
  const slack = (view.max - view.min) / 100;
  const title = [view.axis === "step" ? `Step ${Math.round(at)}` : `${spellElapsed(at, slack / 10)} into the run`];
  const attempt = attemptAt(at);
  const batch = batchAt(at);
  if (attempt) {
    step ??= batch?.[1] ?? stepAt(at);
    if (step != null) title.push(`step ${step}`);
    if (drawing.attempts.length > 1) title.push(attempt.label);
    title.push(new Date((attempt.unix_start + at - attempt.start) * 1000).toLocaleString());
  }
  element(body, "h2", "", title.join(" · "));
  if (batch) element(body, "p", "", describeBatch(batch));
  const distance = ({ start, end }) => Math.max(start - at, at - (end ?? start), 0);
  const near = [...drawing.marks, ...charts.flatMap((chart) => chart.marks)]
    .filter((mark) => view.axis === "time" && distance(mark) <= slack)
    .sort((a, b) => distance(a) - distance(b));
  for (const mark of near.filter((own, index) => near.findIndex(({ label }) => label === own.label) === index)) {
    const detail = mark.detail + (mark.step == null ? "" : `, from step ${mark.step}`);
    const words = distance(mark) > 0 ? `Nearby, ${detail}` : detail;
    element(body, "p", "event", words).style.borderColor = `var(${MARK_TONES[mark.kind]})`;
  }
  const list = element(body, "ul", "legend");
  for (const chart of charts) {
    const values = chart.valuesAt(at);
    if (!values.length || (batch && (chart.style === "stack" || chart.id === "step_time"))) continue;
    const item = element(list, "li", "", `${chart.title} `);
    const spelled = values.map((found) => (chart.lines.length > 1 ? `${found.line.label}: ` : "") + chart.spellValue(found));
    element(item, "b", "", spelled.join(", "));
  }
}
