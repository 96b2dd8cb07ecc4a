// Holds the dashboards' JSON to the types that Grafana publishes as @grafana/schema.
const assert = require("node:assert/strict");
const path = require("node:path");
const { test } = require("node:test");
const Ajv = require("ajv");
const { createGenerator } = require("ts-json-schema-generator");

const TYPES = path.join(process.env.NODE_PATH, "@grafana/schema/dist/types/raw");
const PANELS = { stat: "Stat", table: "Table", timeseries: "TimeSeries", "state-timeline": "StateTimeline" };

function checker(file, type) {
  const schema = createGenerator({ path: path.join(TYPES, file), skipTypeCheck: true }).createSchema(type);
  const fits = new Ajv({ allErrors: true, strict: false }).compile(schema);
  return (value) => (fits(value) ? [] : fits.errors);
}

const checkDashboard = checker("dashboard/x/dashboard_types.gen.d.ts", "Dashboard");
const dashboards = ["fleet", "node"].map((name) => require(`../../dashboards/portleak-${name}.json`));

test("each dashboard fits the schema", () => {
  for (const dashboard of dashboards) assert.deepEqual(checkDashboard(dashboard), []);
  assert.notDeepEqual(checkDashboard({ ...dashboards[0], graphTooltip: "on" }), []);
});

for (const [type, name] of Object.entries(PANELS)) {
  test(`the options of each ${type} panel fit the schema`, () => {
    const check = checker(`composable/${name.toLowerCase()}/panelcfg/x/${name}PanelCfg_types.gen.d.ts`, "Options");
    const panels = dashboards.flatMap((dashboard) => dashboard.panels).filter((panel) => panel.type === type);
    assert.ok(panels.length);
    // Grafana has a default for each option that is left out.
    const faults = panels.flatMap((panel) => check(panel.options ?? {}));
    assert.deepEqual(
      faults.filter((fault) => fault.keyword !== "required"),
      [],
    );
  });
}

test("links carry the view along", () => {
  for (const { links, panels } of dashboards) {
    assert.ok(links.every((link) => link.keepTime && link.url.includes("${datasource:queryparam}&${job:queryparam}")));
    const toNodes = JSON.stringify(panels).match(/\/d\/portleak-node[^"]*/g);
    assert.ok(toNodes.every((url) => url.includes("${__url_time_range}")));
  }
});
