// Asks the server for its state once a second while the page is in view, and sends prompts.

const byId = (id) => document.getElementById(id);
const sum = (items, read) => items.reduce((total, item) => total + (read(item) ?? 0), 0);
let [points, previous, sending] = [[], null, null];

function ask(route, options = {}) {
  const key = sessionStorage.getItem("key");
  return fetch(route, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
}

function totals({time_s, engines, models}) {
  const workers = engines.flatMap((engine) => engine.workers);
  return {
    time: time_s,
    generated: sum(workers, (worker) => worker.generated_tokens),
    read: sum(workers, (worker) => worker.prompt_tokens),
    firsts: sum(engines, (engine) => engine.first_token[0]),
    first_s: sum(engines, (engine) => engine.first_token[1]),
    gaps: sum(engines, (engine) => engine.between_tokens[0]),
    gap_s: sum(engines, (engine) => engine.between_tokens[1]),
    requests: sum(models, (model) => model.succeeded),
    request_s: sum(models, (model) => model.total_s),
    running: engines.length ? sum(workers, (worker) => worker.running) : sum(models, (model) => model.running),
    waiting: sum(workers, (worker) => worker.waiting) + sum(models, (model) => model.pending),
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
  byId("plots").replaceChildren(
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

function modelRow(model) {
  const state = [model.state.toLowerCase() || "not loaded", model.reason].filter(Boolean).join(": ");
  return make(
    "tr",
    {},
    ...[model.name, model.version, model.kind ?? ""].map((text) => make("td", {}, text)),
    make("td", {class: model.state === "READY" ? "good" : "bad"}, state),
    ...[model.running, model.succeeded, model.failed].map((count) => make("td", {}, number(count))),
  );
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
  byId("version").textContent = status.version;
  showPlots(status);
  byId("models").replaceChildren(...status.models.map(modelRow));
  const ensembles = status.models.filter((model) => model.steps?.length);
  byId("drawings").replaceChildren(...ensembles.map(ensembleGraph), ...status.engines.map(clusterGraph));
  const [choice, listed] = [byId("llm"), JSON.stringify(status.llms)];
  if (choice.dataset.listed !== listed) {
    choice.dataset.listed = listed;
    choice.replaceChildren(...status.llms.map(({name, chats}) => make("option", {value: name, "data-chats": chats}, name)));
  }
  byId("try").hidden = !status.llms.length;
}

async function refresh() {
  let [state, good] = ["Unreachable", false];
  try {
    const reply = await ask("despina/status", {signal: AbortSignal.timeout(5000)});
    byId("login").hidden = reply.status !== 401;
    byId("main").hidden = !reply.ok;
    if (reply.status === 401) state = sessionStorage.getItem("key") ? "Wrong key" : "Locked";
    if (reply.ok) {
      const status = await reply.json();
      show(status);
      [state, good] = [status.ready ? "Ready" : "Not ready", status.ready];
    }
  } catch (error) {
    console.warn(error);
  }
  byId("state").textContent = state;
  byId("state").className = `badge ${good ? "good" : "bad"}`;
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event !== "data: [DONE]") yield JSON.parse(event.slice("data: ".length));
  }
}

async function complete(signal) {
  const [text, chats] = [byId("prompt").value, byId("llm").selectedOptions[0].dataset.chats === "true"];
  const body = {model: byId("llm").value, max_tokens: Number(byId("length").value), stream: true, stream_options: {}};
  body.temperature = Number(byId("temperature").value);
  Object.assign(body, chats ? {messages: [{role: "user", content: text}]} : {prompt: text});
  const began = performance.now();
  const reply = await ask(chats ? "v1/chat/completions" : "v1/completions", {method: "POST", body: JSON.stringify(body), signal});
  if (!reply.ok) throw new Error((await reply.json()).message);
  let first;
  for await (const {error, choices, usage} of eventsOf(reply)) {
    if (error) throw new Error(error.message);
    const [{text, delta} = {}] = choices;
    if (delta?.reasoning) byId("answer").append(make("span", {class: "muted"}, delta.reasoning));
    byId("answer").append(text ?? delta?.content ?? "");
    if (!usage.completion_tokens) continue;
    first ??= performance.now();
    const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - first);
    byId("timing").textContent =
      `${usage.completion_tokens} tokens; the first after ${number(first - began)} ms, then ${number(rate)} a second`;
  }
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (sending) return sending.abort();
  sending = new AbortController();
  byId("send").textContent = "Stop";
  byId("answer").textContent = byId("timing").textContent = "";
  try {
    await complete(sending.signal);
  } catch (error) {
    if (!sending.signal.aborted) byId("answer").append(make("span", {class: "bad"}, error.message));
  }
  sending = null;
  byId("send").textContent = "Send";
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.replace(/[^ -~]/g, "").trim());
  refresh();
});

(async () => {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resume) => setTimeout(resume, 1000));
  }
})();
