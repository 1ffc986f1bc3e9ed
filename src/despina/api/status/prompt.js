// Sends the form's prompt, and streams the answer.

let sending = null;

class Refusal extends Error {}

function ask(route, options = {}) {
  const key = sessionStorage.getItem("key");
  return fetch(route, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
}

// For the model that is chosen.
function llmRequest(text, options) {
  const {value: model, dataset} = byId("llm").selectedOptions[0];
  return dataset.chats === "true"
    ? {route: "v1/chat/completions", body: {model, messages: [{role: "user", content: text}], ...options}}
    : {route: "v1/completions", body: {model, prompt: text, ...options}};
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
  }
}

const tokens = (count) => `${number(count)} ${count === 1 ? "token" : "tokens"}`;

// Gives what there is to say about how the answer ended.
async function complete(signal) {
  const {route, body} = llmRequest(byId("prompt").value, {
    max_tokens: Number(byId("length").value),
    temperature: Number(byId("temperature").value),
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
  });
  const began = performance.now();
  const reply = await ask(route, {method: "POST", body: JSON.stringify(body), signal});
  if (!reply.ok) {
    const {message} = await reply.json().catch(() => ({})); // A proxy may have answered.
    throw new Refusal(message ?? `The reply has the status ${reply.status}.`);
  }
  let [first, count, reason] = [null, 0, null];
  for await (const {error, choices, usage} of eventsOf(reply)) {
    if (error) throw new Refusal(error.message);
    const [{text, delta, finish_reason} = {}] = choices;
    if (delta?.reasoning) byId("answer").append(make("span", {class: "muted"}, delta.reasoning));
    byId("answer").append(text ?? delta?.content ?? "");
    reason ??= finish_reason;
    if (!(usage?.completion_tokens > count)) continue;
    count = usage.completion_tokens;
    first ??= {count, time: performance.now()};
    const rate = (1000 * (count - first.count)) / (performance.now() - first.time);
    const pace = rate ? `, then ${number(rate)} a second` : "";
    byId("timing").textContent = `${tokens(count)}; the first after ${number(first.time - began)} ms${pace}`;
  }
  if (!reason) throw new Error("The stream ended early.");
  if (reason !== "length") return "";
  return count < body.max_tokens ? "Cut off: the model's context is full." : `Cut off at the limit of ${tokens(count)}.`;
}

function showSending(controller, ending = "", failed = false) {
  sending = controller;
  byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
  byId("ending").textContent = ending;
  byId("ending").className = failed ? "bad" : "second";
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  byId("answer").textContent = byId("timing").textContent = "";
  showSending(new AbortController());
  try {
    showSending(null, await complete(sending.signal));
  } catch (error) {
    const lost = "The connection to the server failed. Check that it is running, and send again.";
    if (sending.signal.aborted) showSending(null, "Stopped.");
    else showSending(null, error instanceof Refusal ? error.message : lost, true);
  }
});

byId("stop").addEventListener("click", () => sending?.abort());

