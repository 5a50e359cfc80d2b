// The page. All that comes from the server enters it as text nodes, and the content policy forbids any other way.

const STATES = {
  "needs-input": "Needs you", unattended: "Unattended", failed: "Failed", incomplete: "Incomplete",
  interrupted: "Interrupted", done: "Done", working: "Working", waiting: "Waiting", queued: "Queued",
};
const SILENCE_MS = 15_000; // the server sends something every few seconds
const SETTLE_MS = 700; // a tap that comes sooner was meant for whatever was there before
const main = document.querySelector("main");
let leaving = new AbortController(); // it aborts when another view is shown

// Drawing

function el(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat().filter(Boolean)) {
    if (child.constructor !== Object) node.append(child);
    else for (const [name, value] of Object.entries(child)) node.setAttribute(name, value);
  }
  return node;
}

const fill = (node, ...children) => node.replaceChildren(...children.flat().filter(Boolean));
const address = (params) => ({ href: `#${new URLSearchParams(params)}` });
const outcome = () => el("p.outcome", { role: "alert" });
const announce = (text) => { document.querySelector("#announcer").textContent = text; };

function show(title, { back, action, below }, ...content) {
  const heading = el("h1", { tabindex: -1 }, title);
  const link = back && el("a.button.back", address(back), { "aria-label": "Back" }, "‹ Back");
  fill(main, el("header", el("div.row", link, heading, action), below), ...content);
  document.title = `${title} · agentcli`;
  heading.focus();
  return heading;
}

/** Makes a parent's children those of the items. One whose data is unchanged keeps its node, and so its focus. */
function sync(parent, items, draw) {
  const old = new Map([...parent.children].map((node) => [node.drawnFrom, node]));
  const nodes = items.map((item) => {
    const drawnFrom = JSON.stringify(item);
    return old.get(drawnFrom) ?? Object.assign(draw(item), { drawnFrom });
  });
  const kept = new Set(nodes);
  for (const node of [...parent.children]) if (!kept.has(node)) node.remove();
  nodes.forEach((node, at) => node === parent.children[at] || parent.insertBefore(node, parent.children[at]));
}

function ago(moment) {
  const minutes = Math.floor((Date.now() - Date.parse(moment)) / 60_000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

function counts({ added, removed }) {
  return el("span", el("span.good", `+${added}`), " ", el("span.bad", `−${removed}`));
}

function facts(line) {
  const { state, check, changes, cost, project } = line;
  return [
    el(`span.state.${state}`, STATES[state]),
    check && el(check.passed ? "span.good" : "span.bad", check.passed ? "✓ check passed" : "✗ check failed"),
    changes?.files && counts(changes),
    ...[changes?.files && changes.taken && "taken", cost, project].map((text) => text && el("span", text)),
  ];
}

/** Code and bold text get their look. Links and images stay as they were written. */
function prose(text) {
  return text.split(/^```.*\n?/m).flatMap((block, at) => {
    if (at % 2) return el("pre", block);
    return block.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((piece, index) => {
      if (index % 2 === 0) return piece;
      return piece[0] === "`" ? el("code", piece.slice(1, -1)) : el("strong", piece.slice(2, -2));
    });
  });
}

function patch(text) {
  const looks = { "+": ".added", "-": ".removed", "@": ".dim" };
  return el("pre", text.replace(/\n$/, "").split("\n").map((line) => el(`span.line${looks[line[0]] ?? ""}`, line)));
}

// Talking to the server

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, { body, signal, headers } = {}) {
  const response = await fetch(`/page/${path}`, {
    signal,
    headers: { "x-proof": localStorage.proof ?? "", "content-type": "application/json", ...headers },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  });
  if (response.ok) return response;
  if (response.status === 401 && !headers) signInView();
  const said = await response.json().catch(() => ({}));
  throw new Refusal(response.status, said.error ?? `The server answered ${response.status}.`);
}

const ask = async (path, options) => (await request(path, options)).json();
const explain = (error) => (error instanceof Refusal ? error.message : "The server cannot be reached. Try again.");

/** Reads a stream until the view is left. `connect` gives a handler for each connection, which starts afresh. */
async function follow(path, connect, refused) {
  const view = leaving.signal, offline = document.querySelector("#offline");
  while (!view.aborted) {
    const connection = new AbortController(), cut = () => connection.abort();
    let timer = setTimeout(cut, SILENCE_MS);
    view.addEventListener("abort", cut);
    addEventListener("offline", cut);
    try {
      const response = await request(path, { signal: connection.signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader(), take = connect();
      offline.textContent = "";
      for (let rest = "", piece; !(piece = await reader.read()).done; ) {
        clearTimeout(timer);
        timer = setTimeout(cut, SILENCE_MS);
        const events = (rest + piece.value).split("\n\n");
        rest = events.pop();
        for (const event of events) take(event.startsWith("data: ") ? JSON.parse(event.slice(6)) : null);
      }
    } catch (error) {
      if (error.status < 429 && !view.aborted) return refused(error.message);
    } finally {
      clearTimeout(timer);
      view.removeEventListener("abort", cut);
      removeEventListener("offline", cut);
      cut();
    }
    offline.textContent = view.aborted ? "" : "Connection lost. Trying again…";
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

/** Returns a handler that does one thing at a time within `scope`, and tells in `said` how that went. */
function once(scope, said, act) {
  return async (event) => {
    event.preventDefault();
    if (scope.ariaBusy === "true") return;
    scope.ariaBusy = "true";
    fill(said);
    try {
      fill(said, (await act(event))?.note);
    } catch (error) {
      fill(said, el("span.bad", explain(error)));
    }
    scope.ariaBusy = "false";
  };
}

/** A text keeps its key until it has been taken, so sending it again after a lost reply acts once. */
function keyed(field) {
  let key;
  field.addEventListener("input", () => { key = null; });
  return () => {
    key ??= [...crypto.getRandomValues(new Uint8Array(12))].map((n) => n.toString(16).padStart(2, "0")).join("");
    return { text: field.value, key };
  };
}

// Views

async function signIn(token) {
  const headers = { authorization: `Bearer ${token.replace(/[^!-~]/g, "")}` };
  localStorage.proof = (await ask("sign-in", { body: {}, headers }).catch((error) => {
    throw error.status === 401 ? new Refusal(401, "That is not this server’s token.") : error;
  })).proof;
}

function signInView(problem) {
  leaving.abort();
  const token = el("input", { type: "password", autocomplete: "current-password", required: "" });
  const said = outcome(), form = el("form.stack", el("label", "Token", token), el("button.primary", "Sign in"), said);
  form.onsubmit = once(form, said, () => signIn(token.value).then(route));
  fill(said, problem && el("span.bad", problem));
  show("Sign in", {}, el("p", prose("Open the link that `agentcli serve` printed, or give its token.")), form);
}

function listView(all) {
  const list = el("ul.stack"), empty = el("p.empty", "Loading…");
  const other = el("a.button.more", address(all ? {} : { all: 1 }), all ? "Show only current threads" : "Show all threads");
  show("Threads", { action: el("a.button.primary", address({ new: 1 }), "New task") }, list, empty, other);
  const row = (line) => el("li", el(
    "a.card", address({ thread: line.threadId }),
    el("h2", line.title), el("p.detail.dim", line.detail), el("p.facts", facts(line), el("span", line.updatedAt)),
  ));
  let lines, asking;
  follow(all ? "listing?all" : "listing", () => (changed) => {
    if (!(lines = changed ?? lines)) return;
    const focused = list.contains(document.activeElement) && document.activeElement.hash;
    sync(list, lines.map((line) => ({ ...line, updatedAt: ago(line.updatedAt) })), row);
    [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus({ preventScroll: true });
    empty.hidden = lines.length > 0;
    fill(empty, all ? "There are no threads yet." : "Nothing is running, and nothing needs you.");
    const count = lines.filter((line) => line.state === "needs-input").length;
    if (count && count !== asking) announce(`Threads that need you: ${count}`);
    document.title = `${(asking = count) ? `(${count}) ` : ""}Threads · agentcli`;
  }, (problem) => fill(empty, el("span.bad", problem)));
}

function questionCard(thread, question) {
  const said = outcome(), shownAt = Date.now();
  const card = el("section.card.question", { "aria-label": "Question" }, el("h2", question.title));
  const button = (look, label, path, body) => Object.assign(el(look, label), {
    onclick: once(card, said, async () => {
      if (Date.now() - shownAt < SETTLE_MS) return { note: "This question is new. Read it, and tap again." };
      await ask(path, { body: body() });
      card.querySelectorAll("button").forEach((each) => { each.disabled = true; });
    }),
  });
  card.append(question.syntax === "diff" ? patch(question.body) : el("pre", question.body));
  if (question.kind === "message") {
    const choose = (option, at) => button("button", option, "send", () => ({ thread, text: `${at + 1}`, key: question.id }));
    card.append(...question.options.map(choose), el("p.dim", "Your next message is the answer."), said);
    return card;
  }
  const isApproval = question.kind === "approval", label = isApproval ? "Reason, if you deny" : "Your answer";
  const text = el("input", { "aria-label": label, placeholder: label });
  const verdict = (given) => () => (
    { question: question.id, verdict: given, text: isApproval && given === "approve" ? "" : text.value }
  );
  card.append(text, el(
    "div.row.even",
    button("button", "Deny", "answer", verdict("deny")),
    button("button.primary", isApproval ? "Approve" : "Answer", "answer", verdict("approve")),
  ), said);
  return card;
}

/** Lists what to draw: the stored messages with each result beside its call, and the answers being written. */
function entries(messages, written) {
  const drawn = [], calls = new Map(), unstored = new Map(written);
  for (const { id, role, parts } of messages) {
    // The stored text and the streamed one are starts of the same answer.
    const stored = parts.find((part) => part.type === "text")?.text ?? "", live = unstored.get(id) ?? "";
    unstored.delete(id);
    if (stored || live) drawn.push({ id, role, type: "text", text: live.startsWith(stored) ? live : stored });
    for (const part of parts.filter((each) => each.type !== "text")) {
      if (part.type === "result") Object.assign(calls.get(part.id) ?? {}, { result: part });
      else calls.set(part.id, drawn[drawn.push({ ...part, at: `${id} ${drawn.length}` }) - 1]);
    }
  }
  return [...drawn, ...[...unstored].map(([id, text]) => ({ id, role: "assistant", type: "text", text }))];
}

function entry({ type, role, text, label, result }) {
  if (type === "text" && role === "user") return el("div.text.user", el("span.unseen", "You: "), text);
  if (type === "text") return el("div.text", el("span.unseen", "Agent: "), prose(text));
  const [look, sign, meaning] = !result ? ["dim", "…", "open"] : result.failed ? ["bad", "✗", "failed"] : ["good", "✓", "done"];
  const mark = type === "call" && el(`span.${look}`, { role: "img", "aria-label": meaning }, `${sign} `);
  return el("details", el("summary", mark, label), text && el("pre", text), result && el("pre", result.text));
}

function landButton(thread, scope, said) {
  const land = () => {
    if (!confirm("Commit this work on the branch that it started from, if its check passes there?")) return null;
    fill(said, "Landing…");
    return ask("land", { body: { thread } });
  };
  return Object.assign(el("button", "Land"), { onclick: once(scope, said, land) });
}

function threadView(thread) {
  const summary = el("p.facts"), earlier = el("p.dim"), log = el("div.stack"), notes = el("div.stack"), asked = el("div");
  const field = el("textarea", { rows: 1, "aria-label": "Message", placeholder: "Message", required: "" });
  const said = outcome(), form = el("form.row", field, el("button.primary", "Send")), actions = el("div.row.even");
  const message = keyed(field), stop = el("button", "Stop"), land = landButton(thread, actions, said);
  const footer = el("footer", { hidden: "" }, said, actions, form);
  actions.append(el("a.button", address({ thread, diff: 1 }), "Changes"), stop, land);
  stop.onclick = once(actions, said, () => confirm("Stop this thread and its jobs?") && ask("stop", { body: { thread } }));
  form.onsubmit = once(form, said, async () => {
    const { note } = await ask("send", { body: { thread, ...message() } });
    form.reset();
    return { note: note ?? "Sent." };
  });
  field.onkeydown = (event) => { if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit(); };
  const heading = show(thread, { back: {}, below: summary }, earlier, log, notes, asked, footer);

  let state;
  function showStatus(line) {
    const isActive = ["working", "waiting", "queued", "needs-input"].includes(line.state);
    fill(heading, line.title);
    fill(summary, facts(line));
    fill(
      notes,
      line.check && el("p.dim", "Check: ", el("code", line.check.command)),
      line.warnings.map((warning) => el("p.warning", warning)),
      // While it works, and when it is done, the detail only repeats the conversation.
      !line.question && line.state !== "done" && el(`p.${line.state}`, line.state === "working" ? "Working…" : line.detail),
    );
    sync(asked, line.question ? [line.question] : [], (question) => questionCard(thread, question));
    footer.hidden = false;
    stop.hidden = !(isActive || line.hasJobs);
    land.hidden = isActive || !line.worktree || Boolean(line.changes?.taken);
    if (state && line.state !== state) announce(`${STATES[line.state]}: ${line.detail}`);
    if (line.state !== state && said.textContent === "Sent.") fill(said);
    state = line.state;
    document.title = `${line.title} · agentcli`;
  }

  follow(`thread?${new URLSearchParams({ thread })}`, () => {
    let messages = [];
    const written = new Map();
    return (update) => {
      if (!update) return;
      const { tail, status } = update, page = document.documentElement;
      const followsEnd = page.scrollHeight - scrollY - innerHeight < 80;
      if (tail) {
        messages = [...messages.slice(0, messages.findIndex((each) => each.id === tail.after) + 1), ...tail.messages];
        if (!tail.after) fill(earlier, tail.isCut && prose("Earlier messages are left out; `agentcli threads show` has them."));
      }
      for (const [id, text] of Object.entries(update.written)) written.set(id, (written.get(id) ?? "") + text);
      // Once a turn is over the stored messages are whole, and an answer that is not among them was taken back.
      if (status && status.state !== "working" && !Object.keys(update.written).length) written.clear();
      sync(log, entries(messages, written), entry);
      if (status) showStatus(status);
      if (followsEnd) scrollTo(0, page.scrollHeight);
    };
  }, (problem) => {
    footer.hidden = true;
    fill(notes, el("p.empty.bad", problem));
  });
}

async function diffView(thread) {
  const list = el("div.stack", el("p.empty", "Loading…"));
  show("Changes", { back: { thread } }, list, el("div"));
  try {
    const { files, warnings } = await ask(`diff?${new URLSearchParams({ thread })}`);
    const file = (each) => el(
      "details.file", files.length <= 3 && { open: "" },
      el("summary", `${each.path} `, each.status !== "changed" && el("span.dim", `${each.status} `), counts(each)),
      each.patch ? patch(each.patch) : el("pre.dim", each.is_binary ? "A binary file." : "No line has changed."),
    );
    const none = !files.length && el("p.empty", "This thread has changed no files.");
    fill(list, warnings.map((warning) => el("p.warning", warning)), files.map(file), none);
  } catch (error) {
    fill(list, el("p.empty.bad", explain(error)));
  }
}

async function newTaskView() {
  const project = el("select"), field = el("textarea.tall", { required: "" }), said = outcome(), form = el("form.stack");
  const message = keyed(field);
  show("New task", { back: {} }, form);
  form.onsubmit = once(form, said, async () => {
    const { thread, note } = await ask("start", { body: { project: project.value, ...message() } });
    if (note) alert(note);
    location.replace(address({ thread }).href);
  });
  try {
    const projects = await ask("projects");
    project.append(...projects.map((path) => el("option", { value: path }, `${path.split("/").pop()} (${path})`)));
    fill(form, projects.length
      ? [el("label", "Project", project), el("label", "What should be done?", field), el("button.primary", "Start"),
         said, el("p.dim", "It works in a worktree of its own, in the sandbox.")]
      : el("p.empty", "No git project has a thread yet, or a table in the config."));
  } catch (error) {
    fill(form, el("p.empty.bad", explain(error)));
  }
}

async function route() {
  leaving.abort();
  leaving = new AbortController();
  const params = new URLSearchParams(location.hash.slice(1)), token = params.get("token"), thread = params.get("thread");
  if (token !== null) {
    params.delete("token");
    history.replaceState(null, "", `#${params}`);
    return signIn(token).then(route, (error) => signInView(explain(error)));
  }
  if (thread) return params.has("diff") ? diffView(thread) : threadView(thread);
  return params.has("new") ? newTaskView() : listView(params.has("all"));
}

addEventListener("hashchange", route);
route();
