// What Grafana would show of Prometheus's answers. Transformations, overrides, units and colours are its own
// code. Only the step from an answer to frames is ours, since that is in its server.
const { JSDOM } = require("jsdom");

const { window } = new JSDOM("", { url: "http://localhost" });
Object.assign(globalThis, { window, document: window.document, localStorage: window.localStorage });
globalThis.navigator ??= window.navigator;
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

const theme = grafana.createTheme();

// Grafana's app fills these registries when it starts.
grafana.standardTransformersRegistry.setInit(() =>
  Object.entries(grafana.standardTransformers)
    .filter(([name]) => /^(organizeFields|convertFieldType|sortBy)Transformer$/.test(name))
    .map(([, transformation]) => ({ id: transformation.id, name: transformation.id, transformation })),
);
const property = (id) => {
  const isCustom = id.startsWith("custom.");
  const path = id.replace("custom.", "");
  return { id, path, isCustom, name: id, process: grafana.identityOverrideProcessor, shouldApply: () => true };
};
const STANDARD = ["unit", "min", "decimals", "color", "noValue", "thresholds", "mappings", "links"];
const CUSTOM = ["cellOptions", "width", "minWidth", "lineStyle", "fillOpacity", "showPoints"];
const fieldConfigRegistry = new grafana.FieldConfigOptionsRegistry(() =>
  [...STANDARD, ...CUSTOM.map((name) => `custom.${name}`)].map(property),
);

function asTable(answer) {
  const labels = [...new Set(answer.flatMap((series) => Object.keys(series.metric)))].sort();
  const column = (name, type, of) => ({ name, type, values: answer.map(of) });
  return grafana.toDataFrame({
    fields: [
      column("Time", "time", (series) => series.value[0] * 1000),
      ...labels.map((label) => column(label, "string", (series) => series.metric[label] ?? "")),
      column("Value", "number", (series) => Number(series.value[1])),
    ],
  });
}

function asSeries({ metric, value, values = [value] }, { legendFormat = "" }) {
  const config = { displayNameFromDS: grafana.renderLegendFormat(legendFormat, metric) };
  return grafana.toDataFrame({
    fields: [
      { name: "Time", type: "time", values: values.map(([time]) => time * 1000) },
      { name: "Value", type: "number", labels: metric, config, values: values.map(([, it]) => Number(it)) },
    ],
  });
}

/** A panel's fields. Each has its heading, its values, and each value's text and colour. */
async function show(panel, answers) {
  const frames = panel.targets.flatMap((target) => {
    const answer = answers[target.expr];
    if (target.format !== "table") return answer.map((series) => asSeries(series, target));
    return answer.length ? [asTable(answer)] : [];
  });
  const data = await lastValueFrom(grafana.transformDataFrame(panel.transformations ?? [], frames));
  const fieldConfig = { overrides: [], ...panel.fieldConfig };
  for (const { id } of fieldConfig.overrides.flatMap((override) => override.properties)) {
    fieldConfigRegistry.get(id);
  }
  const replaceVariables = (text) => text;
  const shown = grafana.applyFieldOverrides({ data, fieldConfig, fieldConfigRegistry, theme, replaceVariables });
  return shown.flatMap((frame) =>
    frame.fields
      .filter((field) => field.name !== "Time" || panel.type === "table")
      .map((field) => {
        const cells = field.values.map(field.display);
        return {
          heading: grafana.getFieldDisplayName(field, frame, shown),
          config: field.config,
          values: field.values,
          texts: cells.map(grafana.formattedValueToString),
          colours: cells.map((cell) => nameOf(cell.color)),
        };
      }),
  );
}

const COLOURS = ["red", "orange", "green", "blue", "gray", "text"];
const hex = (colour) => colour && grafana.colorManipulator.asHexString(colour).toLowerCase();
const nameOf = (colour) => COLOURS.find((name) => hex(theme.visualization.getColorByName(name)) === hex(colour));

module.exports = { show, grafana, theme };
