// drawFrame(element, frame, who) draws the engine's books after one step: the queues, the batch
// and the KV cache. who(request) gives the {label, colour} of anything with an id and an index.
// All text goes in as text nodes, and so stays text.
"use strict";
{
  const SMALL_POOL = 96;  // blocks drawn at most; a larger pool shows those that matter most
  const MAX_MARKS = 32;  // tokens of one request that get a mark each in the batch
  const WAITS_FOR = {
    slot: "waits for a slot: all were taken in this step.",
    memory: "waits for memory: too little was free in this step.",
    budget: "waits for budget: this step had no tokens to spare.",
  };

  function make(tag, className, children = [], data = {}) {
    const node = Object.assign(document.createElement(tag), { className });
    node.append(...children);
    Object.assign(node.dataset, data);
    return node;
  }

  function owned(node, request, who) {
    Object.assign(node.dataset, { id: request.id, index: request.index ?? 0 });
    node.style.setProperty("--colour", who(request).colour);
    return node;
  }

  const number = n => n.toLocaleString("en");
  const bold = text => make("b", "", [text]);
  const remark = (text, data) => make("div", "remark", [text], data);
  const part = (name, title, note, ...children) =>
    make("div", `part ${name}`, [make("div", "title", [bold(title), " ", note]), ...children]);

  function chip(request, frame, who) {
    let text = ` ${request.prompt_tokens} + ${request.output_tokens}`;
    const paused = Boolean(request.preempted || request.swapped);
    if (paused) text += request.swapped ? " · paused, swapped out" : " · paused";
    const node = make("span", "request", [bold(who(request).label), text], { paused });
    if (frame.num_blocks <= SMALL_POOL && request.blocks.length) {
      node.append(" ", make("span", "block-table", [`[${request.blocks.join(", ")}]`]));
    }
    return owned(node, request, who);
  }

  function queues(frame, who) {
    const chips = requests => make("div", "items", requests.map(r => chip(r, frame, who)));
    const key = "prompt + answer tokens" + (frame.num_blocks <= SMALL_POOL ? " [block table]" : "");
    const running = part("running", `Running: ${frame.running.length}`, key, chips(frame.running));
    const waiting = part("waiting", `Waiting: ${frame.num_waiting}`, "", chips(frame.waiting));
    const [first] = frame.waiting, hidden = frame.num_waiting - frame.waiting.length;
    if (hidden > 0) waiting.lastChild.append(remark(`and ${number(hidden)} more`));
    if (first && frame.waiting_for) {
      const why = `${who(first).label}, first in line, ${WAITS_FOR[frame.waiting_for]}`;
      waiting.append(remark(why, { waitingFor: frame.waiting_for }));
    }
    return [running, waiting];
  }

  function chunk(entry, who) {
    const { tokens, drafts = 0, accepted = 0 } = entry, known = tokens - drafts;
    const marks = (count, className, text) =>
      Array.from({ length: count }, () => make("span", `token ${className}`, [text]));
    return owned(make("span", "chunk", [
      bold(who(entry).label), " ",
      ...marks(Math.min(known, MAX_MARKS), "known", ""), known > MAX_MARKS ? "…" : "",
      ...marks(accepted, "accepted", "✓"), ...marks(drafts - accepted, "rejected", "✗"),
      ` ${tokens}`,
    ], { tokens, drafts, accepted }), entry, who);
  }

  function batch({ batch }, who) {
    const total = batch.reduce((sum, entry) => sum + entry.tokens, 0);
    const key = batch.some(entry => entry.drafts) ? "; drafts: ✓ accepted, ✗ rejected" : "";
    const chunks = make("div", "items", batch.map(entry => chunk(entry, who)));
    return part("batch", `Batch: ${number(total)}`, `tokens computed in the step${key}`, chunks);
  }

  function share(className, amount, total, text = "") {
    const node = make("span", className, [text], { amount });
    node.style.width = `${100 * amount / total}%`;
    return node;
  }

  // A cache with no blocks is one bar of tokens.
  function tokenBar({ running, capacity }, who) {
    const held = running.reduce((sum, request) => sum + request.held, 0);
    const shares = running.map(r => owned(share("held", r.held, capacity, who(r).label), r, who));
    const note = `${number(held)} of ${number(capacity)} tokens held`;
    return part("pool", "KV cache", note, make("div", "bar", shares));
  }

  // Of a large pool: the shared blocks, then each request's newest in turn, then findable ones.
  function blocksThatMatter({ shared_blocks, running, findable_blocks = [] }) {
    const chosen = new Set(Object.keys(shared_blocks).map(Number));
    for (let back = 1; back <= SMALL_POOL && chosen.size < SMALL_POOL; back++) {
      for (const { blocks } of running) if (back <= blocks.length) chosen.add(blocks.at(-back));
    }
    const first = [...chosen, ...findable_blocks.slice(0, SMALL_POOL)].slice(0, SMALL_POOL);
    return first.sort((a, b) => a - b);
  }

  function pool(frame, who) {
    const { num_blocks, used_blocks, shared_blocks, findable_blocks = [] } = frame;
    const findable = new Set(findable_blocks), owners = new Map();
    for (const request of frame.running) for (const b of request.blocks) owners.set(b, request);

    function draw(block) {
      const owner = owners.get(block), count = shared_blocks[block] ?? (owner ? 1 : 0);
      const state = ["free", "held"][count] ?? "shared";
      const node = make("span", "block", [make("small", "", [block])], { block, count, state });
      if (findable.has(block)) node.dataset.state = "findable";
      if (count) node.append(make("b", "count", [`×${count}`]));
      if (state !== "held") return node;
      node.append(make("small", "", [who(owner).label]));
      return owned(node, owner, who);
    }

    const small = num_blocks <= SMALL_POOL, shared = Object.keys(shared_blocks).length;
    const blocks = small ? [...Array(num_blocks).keys()] : blocksThatMatter(frame);
    const note = `${number(used_blocks)} of ${number(num_blocks)} blocks in use, ` +
      `${number(shared)} shared, ${frame.block_size} tokens each`;
    const node = part("pool", "KV cache", note, make("div", "blocks", blocks.map(draw)));
    if (!small) {
      const { num_findable = findable.size } = frame;  // the list may be cut short
      const amounts = { shared, held: used_blocks - shared, findable: num_findable };
      const shares = Object.entries(amounts).map(([name, n]) => share(name, n, num_blocks));
      node.firstChild.after(make("div", "bar whole", shares));
      const rest = used_blocks + num_findable - blocks.length;
      if (rest > 0) node.append(remark(`and ${number(rest)} more, held or findable`));
    }
    const key = (state, text) => make("span", "", [make("span", `swatch ${state}`), text]);
    node.append(make("div", "items remark legend", [
      key("held", "held"), key("shared", "shared"), key("findable", "free, still findable"),
      key("free", "free"), "×2: reference count",
    ]));
    return node;
  }

  window.drawFrame = (element, frame, who) => {
    element.classList.add("frame");
    element.dataset.step = frame.step;
    const cache = "capacity" in frame ? tokenBar(frame, who) : pool(frame, who);
    element.replaceChildren(...queues(frame, who), frame.batch ? batch(frame, who) : "", cache);
  };

  document.head.append(make("style", "", [`
    .frame {
      --paper: var(--card, Canvas); --pen: var(--ink, CanvasText);
      --faint: var(--dim, color-mix(in srgb, var(--pen) 65%, var(--paper)));
      --edge: var(--line, #8886); --empty: var(--free, #8883); --colour: var(--accent, #0072b2);
      display: grid; grid-template-columns: minmax(0, 1fr); gap: 10px; color: var(--pen);
      font: 13px/1.4 system-ui, sans-serif; font-variant-numeric: tabular-nums; overflow-wrap: anywhere;
      & * { box-sizing: border-box; }
      .title, .remark { margin: 4px 0; color: var(--faint); }
      .title b { color: var(--pen); font-size: 15px; }
      .items { display: flex; flex-wrap: wrap; align-items: start; gap: 4px 6px; min-height: 24px; }
      .request, .chunk { padding: 2px 7px; border: 1px solid var(--edge); border-left: 7px solid var(--colour); border-radius: 6px; }
      .request[data-paused=true] { border-style: dashed dashed dashed solid; font-style: italic; }
      .token { display: inline-block; width: 5px; height: 14px; margin-right: 1px; vertical-align: -2px; background: var(--colour); }
      .accepted, .rejected { width: 14px; border: 1px solid var(--colour); background: none; font-size: 11px; line-height: 12px; text-align: center; vertical-align: 1px; }
      .rejected { border: 1px dashed var(--faint); color: var(--faint); }
      .blocks { display: grid; grid-template-columns: repeat(auto-fill, minmax(42px, 1fr)); gap: 3px; }
      .block { height: 48px; border-radius: 5px; overflow: hidden; line-height: 14px; text-align: center; white-space: nowrap; }
      .block > * { display: block; overflow: hidden; text-overflow: ellipsis; }
      .block small { color: inherit; font-size: 11px; }
      .block, .swatch { border: 2px solid transparent; }
      .free, [data-state=free] { background: var(--empty); }
      .held, [data-state=held] { border-color: var(--colour); background: color-mix(in srgb, var(--colour) 35%, var(--paper)); }
      .shared, [data-state=shared] { background: var(--pen); color: var(--paper); }
      .findable, [data-state=findable] { border: 2px dashed var(--faint); background: repeating-linear-gradient(135deg, var(--edge) 0 2px, var(--paper) 2px 6px); }
      .bar { display: flex; height: 28px; overflow: hidden; background: var(--empty); line-height: 24px; text-align: center; }
      .bar > * { overflow: hidden; border-style: solid; border-width: 2px 1px; white-space: nowrap; }
      .bar > [data-amount="0"] { display: none; }
      .whole { height: 12px; margin-bottom: 6px; }
      .legend { gap: 2px 12px; min-height: 0; }
      .swatch { display: inline-block; width: 14px; height: 14px; margin-right: 4px; border-radius: 3px; vertical-align: -2px; }
    }`]));
}
