// What someone sees who opens the dashboards after the trouble that record.py makes.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const { show, grafana, theme } = require("./grafana.cjs");

const { ids, start, end, views } = require(process.env.ANSWERS);
const panelsOf = (view) =>
  require(`../../dashboards/portleak-${view === "fleet" ? "fleet" : "node"}.json`).panels.filter((it) => it.targets);
const open = (view, title) =>
  show(
    panelsOf(view).find((panel) => panel.title === title),
    views[view],
  );
const column = (fields, heading) => fields.find((field) => field.heading === heading);

function rows(fields, headings) {
  return fields[0].texts.map((_, at) => headings.map((heading) => column(fields, heading).texts[at]));
}

async function numbers(view) {
  const each = panelsOf(view)
    .filter((panel) => panel.type === "stat")
    .map(async (panel) => {
      const [{ texts, colours }] = await show(panel, views[view]);
      return [panel.title, `${texts} ${colours}`];
    });
  return Object.fromEntries(await Promise.all(each));
}

test("the numbers say whether anything is wrong", async () => {
  const { "Clients lost in 5 minutes": lost, ...fleet } = await numbers("fleet");
  assert.match(lost, /^[1-9]\d* red$/);
  assert.deepEqual(fleet, {
    "Leaked ports": "4 red",
    "Unreachable ports": "1 red",
    "Open past the firewall": "1 orange",
    "Nodes not fully watched": "2 orange",
  });
  assert.deepEqual(await numbers("worker-1"), {
    "Leaked ports": "1 red",
    "Unreachable ports": "0 green",
    "Clients lost in 5 minutes": "0 green",
    "Open past the firewall": "0 green",
    "Nodes not fully watched": "0 green",
  });
});

test("a number without data is grey, never green", () => {
  for (const panel of panelsOf("fleet").filter((it) => it.type === "stat")) {
    const field = { type: "number", config: panel.fieldConfig.defaults };
    const { text, color } = grafana.getDisplayProcessor({ field, theme })(null);
    assert.deepEqual([text, color], ["No data", theme.visualization.getColorByName("gray")]);
  }
});

test("each port in trouble has a row: where, whose, whom it hurts and what to type", async () => {
  const fields = await open("fleet", "Ports in trouble");
  const words = ["Node", "Port", "Problem", "Container", "Harm", "Type this"];
  assert.deepEqual(
    fields.map((field) => field.heading),
    ["Node", "Port", "Problem", "Container", "Harm", "Clients lost", "Since", "Type this"],
  );
  const onHost = (port, ...cells) => ["host-1", `${port}/tcp`, ...cells, `sudo portleak why ${port}/tcp`];
  const inPod = "kubectl -n portleak exec portleak-x7k2p -- portleak why 8000/tcp";
  assert.deepEqual(rows(fields, words).sort(), [
    onHost(8000, "leak: surviving_process", ids.api, `blocks ${ids.successor}`),
    onHost(8001, "leak: stale_forward", ids.old, "traffic goes to another container"),
    onHost(8002, "leak: stale_forward", ids.idle, "none yet"),
    onHost(8004, "broken: unreachable", ids.shop, "traffic does not reach it"),
    ["worker-1", "8000/tcp", "leak: surviving_process", ids.api, "none yet", inPod],
  ]);

  const [port, harm, lost, since] = ["Port", "Harm", "Clients lost", "Since"].map((it) => column(fields, it));
  assert.equal(port.texts[0], "8004/tcp", "the port that loses most clients is first");
  assert.match(`${lost.texts[0]} ${lost.colours[0]}`, /^[1-9]\d* red$/);
  assert.deepEqual([lost.texts[1], lost.colours[1], since.texts[0]], ["0", "text", "-"]);
  assert.ok(since.values.slice(1).every((time) => start * 1000 <= time && time <= end * 1000));
  assert.ok(since.texts.slice(1).every((text) => / ago$|^in a few seconds$/.test(text)));
  assert.deepEqual(
    harm.colours,
    harm.texts.map((text) => (text === "none yet" ? "orange" : "red")),
  );
  for (const field of [harm, lost]) assert.equal(field.config.custom.cellOptions.type, "color-text");
  assert.match(column(fields, "Node").config.links[0].url, /^\/d\/portleak-node\?.*var-instance=/);
});

test("an id that looks like a number stays as it is", async () => {
  const panel = panelsOf("fleet").find((it) => it.title === "Ports in trouble");
  const answers = JSON.parse(JSON.stringify(views.fleet).replaceAll(ids.old, "29e015604305"));
  assert.ok(column(await show(panel, answers), "Container").texts.includes("29e015604305"));
});

test("a node that can only poll is told apart from one that is blind", async () => {
  const fields = await open("fleet", "Nodes to look at");
  assert.deepEqual(
    fields.map((field) => field.heading),
    ["Node", "Finding", "Type this"],
  );
  const { colours } = column(fields, "Finding");
  const found = rows(fields, ["Node", "Finding", "Type this"]).map((row, at) => [...row, colours[at]]);
  const inPod = "kubectl -n portleak exec portleak-x7k2p -- portleak doctor";
  assert.deepEqual(found.sort(), [
    ["host-1", "cannot use probe_listen", "sudo portleak doctor", "orange"],
    ["host-1", "has ports open past the firewall", "sudo portleak exposed", "orange"],
    ["host-2", "its agent is down", "systemctl status portleak", "red"],
    ["worker-1", "polls, as its kernel allows no probes", inPod, "blue"],
  ]);

  const now = async (view, source) => {
    const { texts, colours } = column(await open(view, "Sources"), source);
    return `${texts.at(-1)} ${colours.at(-1)}`;
  };
  assert.equal(await now("host-1", "probe_bind"), "up green");
  assert.equal(await now("host-1", "probe_listen"), "down red");
  assert.equal(await now("worker-1", "probe_bind"), "not on this kernel blue");
});

/** For each graph, some lines that have to rise above 0, and how their highest value reads. */
const COUNT = /^[1-9]\d*$/;
const TIME = /^[\d.]+ (ms|s)$/;
const GRAPHS = {
  "When it began": [["leak: stale_forward", "leak: surviving_process", "broken: unreachable"], COUNT],
  "New leaks by node": [["host-1", "worker-1"], COUNT],
  "Clients turned away": [["8004/tcp: no_socket"], COUNT],
  "Failed binds by port": [["8000/tcp"], COUNT],
  "Automatic reclaim": [["dry_run"], COUNT],
  "Time to release a socket": [["median", "99th percentile", "grace"], TIME],
  "Time to release a forward or flow": [["median", "99th percentile", "grace"], TIME],
  CPU: [["agent"], /^[\d.]+%$/],
  Memory: [["agent"], /^[\d.]+ MiB$/],
};

for (const view of ["fleet", "host-1"]) {
  for (const { title } of panelsOf(view).filter((panel) => panel.type === "timeseries")) {
    test(`${view}: "${title}" shows more than zeros`, async () => {
      const fields = await open(view, title);
      const [lines, reading] = GRAPHS[title];
      for (const line of lines) {
        assert.ok(column(fields, line), `${line} is not among ${fields.map((field) => field.heading)}`);
        const { values, texts } = column(fields, line);
        const highest = Math.max(...values.filter(Number.isFinite));
        assert.ok(highest > 0, line);
        assert.match(texts[values.indexOf(highest)], reading);
      }
    });
  }
}
