// Asks the server for its state once a second while the page is in view.

const sum = (items, read) => items.reduce((total, item) => total + (read(item) ?? 0), 0);
let [points, previous, latest] = [[], null, null];

function totals({time_s, engines, requests}) {
  const workers = engines.flatMap((engine) => engine.workers);
  return {
    time: time_s,
    generated: sum(workers, (worker) => worker.generated_tokens),
    read: sum(workers, (worker) => worker.prompt_tokens),
    firsts: sum(engines, (engine) => engine.first_token[0]),
    first_s: sum(engines, (engine) => engine.first_token[1]),
    gaps: sum(engines, (engine) => engine.between_tokens[0]),
    gap_s: sum(engines, (engine) => engine.between_tokens[1]),
    requests: requests.succeeded,
    request_s: requests.total_s,
    running: engines.length ? sum(workers, (worker) => worker.running) : requests.running,
    waiting: sum(workers, (worker) => worker.waiting) + requests.waiting,
    cache: (100 * sum(workers, (worker) => worker.used_blocks)) / sum(engines, (engine) => engine.num_blocks),
  };
}

function showPlots(status) {
  const now = totals(status);
  // A count falls when its worker starts again.
  const rise = (key) => (previous && now[key] >= previous[key] ? now[key] - previous[key] : NaN);
  const rate = (key) => rise(key) / rise("time");
  const meanMs = (total, count) => (1000 * rise(total)) / rise(count);
  points = points.filter(({time}) => time < now.time && time > now.time - HISTORY_S);
  points.push({
    ...now,
    output: rate("generated"),
    prompt: rate("read"),
    served: rate("requests"),
    first: meanMs("first_s", "firsts"),
    gap: meanMs("gap_s", "gaps"),
    whole: meanMs("request_s", "requests"),
  });
  previous = now;
  const queue = plot("Queue", {running: "running", waiting: "waiting"}, points);
  update(
    byId("plots"),
    ...(status.engines.length
      ? [
          plot("Throughput, tokens/s", {output: "output", prompt: "prompt"}, points),
          plot("Mean latency, ms", {"first token": "first", "between tokens": "gap"}, points),
          queue,
          plot("KV cache, %", {"in use": "cache"}, points),
        ]
      : [
          plot("Throughput, requests/s", {done: "served"}, points),
          plot("Mean latency, ms", {request: "whole"}, points),
          queue,
        ]),
  );
}

// `instead` replaces the model's own state, when that of the server matters more.
function modelRow(model, instead) {
  const state = instead ?? [model.state.toLowerCase() || "not loaded", model.reason].filter(Boolean).join(": ");
  const counts = [model.running, model.waiting, model.succeeded, model.failed, model.restarts];
  return make(
    "tr",
    {},
    ...[model.name, model.version ?? "", model.kind ?? ""].map((text) => make("td", {}, text)),
    make("td", {class: state === "ready" ? "good" : "bad"}, state),
    ...counts.map((count) => make("td", {}, number(count))),
  );
}

const showModels = ({models}, instead) => update(byId("models"), ...models.map((model) => modelRow(model, instead)));

function showAccess({llms, example, grpc_port, grpc_tls, needs_key}) {
  const url = (route) => new URL(route, location.href).href;
  const addresses = {
    OpenAI: llms.length && url("v1"),
    Anthropic: llms.length && url(".").slice(0, -1),
    "KServe HTTP": url("v2"),
    "KServe gRPC": grpc_port && `${location.hostname}:${grpc_port}${grpc_tls ? " (TLS)" : ""}`,
    Metrics: url("metrics"),
  };
  const offered = Object.entries(addresses).filter(([, address]) => address);
  update(byId("addresses"), ...offered.flatMap(([label, address]) => [make("dt", {}, label), make("dd", {}, address)]));
  const {route, body} = llms.length ? llmRequest("Hello!", {max_tokens: 64}) : example;
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [
    `curl ${quoted(url(route))}`,
    "-H 'Content-Type: application/json'",
    ...(needs_key ? ['-H "Authorization: Bearer $DESPINA_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ];
  update(byId("example"), lines.join(" \\\n  "));
}

function ensembleGraph({name, steps}) {
  const nodes = steps.map((step) => ({...step, title: step.model, note: step.streams ? "streams" : "answers once"}));
  for (const node of nodes) {
    node.after = node.after.map(([index, tensors]) => [nodes[index], tensors.join(", "), steps[index].streams]);
  }
  return graph(name, `an ensemble of ${steps.length} steps`, nodes);
}

function clusterGraph({name, summary, workers}) {
  const server = {title: "server", note: "routes requests", ready: true, after: []};
  const nodes = workers.map((worker) => ({
    ...worker,
    title: worker.ranks > 1 ? `${worker.name} ×${worker.ranks}` : worker.name,
    note: `${worker.running} run, ${worker.waiting} wait`,
  }));
  const readers = nodes.filter((node) => !node.decodes);
  for (const node of nodes) {
    const handOffs = node.decodes ? readers.map((reader) => [reader, "KV", true]) : [];
    node.after = handOffs.length ? handOffs : [[server, "requests", false]];
  }
  return graph(name, summary, [server, ...nodes]);
}

function show(status) {
  update(byId("version"), status.version);
  const warnings = status.engines.flatMap((engine) => engine.warnings);
  update(byId("warnings"), ...warnings.map((warning) => make("p", {class: "card second"}, warning)));
  showPlots(status);
  showModels(status, status.draining ? "shutting down" : null);
  const ensembles = status.models.filter((model) => model.steps?.length);
  update(byId("drawings"), ...ensembles.map(ensembleGraph), ...status.engines.map(clusterGraph));
  update(byId("llm"), ...status.llms.map(({name, chats}) => make("option", {value: name, "data-chats": chats}, name)));
  byId("try").hidden = !status.llms.length;
  showAccess(status);
}

function showState(state, notice = "") {
  update(byId("state"), state);
  byId("state").className = `badge ${state === "Ready" ? "good" : "bad"}`;
  update(byId("notice"), notice);
  byId("notice").hidden = !notice;
  byId("main").classList.toggle("stale", state === "Unreachable");
  byId("forget").hidden = !sessionStorage.getItem("key");
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  const reply = await ask("despina/status", {signal: AbortSignal.timeout(5000)}).catch(() => null);
  const status = reply?.ok ? await reply.json().catch(() => null) : null;
  if (key !== sessionStorage.getItem("key")) return; // The reply is to a key that has been changed.
  const locked = reply?.status === 401;
  if (status || locked) latest = status;
  byId("login").hidden = !locked;
  byId("main").hidden = !latest;
  if (locked) return showState(key ? "Wrong key" : "Locked");
  if (!status) {
    if (latest) showModels(latest, "unknown");
    return showState("Unreachable", "The server does not answer, so any figures here are old. This page keeps trying.");
  }
  show(status);
  if (status.draining) return showState("Shutting down", "The server finishes its running requests, and takes no new ones.");
  showState(status.ready ? "Ready" : "Not ready");
}

byId("llm").addEventListener("change", () => showAccess(latest));

byId("copy").addEventListener("click", () => {
  getSelection().selectAllChildren(byId("example"));
  // `navigator.clipboard` is missing on plain HTTP, but for localhost.
  byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  setTimeout(() => (byId("copy").textContent = "Copy"), 2000);
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.replace(/[^ -~]/g, "").trim());
  byId("key").value = "";
  refresh();
});

byId("forget").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  refresh();
});

(async () => {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resume) => setTimeout(resume, 1000));
  }
})();
