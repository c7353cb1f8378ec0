// drawFrame(element, frame, who) draws the engine's books after one step: the queues and the
// KV cache. who(request) gives the {label, colour} of anything with an id and an index.
// All text goes in as text nodes, and so stays text.
"use strict";
{
  const SMALL_POOL = 96;  // blocks drawn at most; a larger pool shows those that matter most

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
  const remark = text => make("div", "remark", [text]);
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

  // A reason comes with figures that can be checked against the picture.
  function lack(request, frame) {
    const tokens = request.prompt_tokens + request.output_tokens;
    switch (frame.waiting_for) {
      case "slot": return "for a slot, with none free";
      case "budget": return "for budget, with none of the step's tokens to spare";
      case "memory":
        return `for memory: its ${tokens} tokens take ${Math.ceil(tokens / frame.block_size)} ` +
          `blocks, with ${frame.num_blocks - frame.used_blocks} free`;
    }
  }

  function why(request, frame) {
    if (!frame.waiting_for) return "has room, so the next step may admit it.";
    return `waits ${lack(request, frame)}.`;
  }

  function queues(frame, who) {
    const chips = requests => make("div", "items", requests.map(r => chip(r, frame, who)));
    const key = make("span", "", ["prompt + answer tokens"]);
    if (frame.num_blocks <= SMALL_POOL) key.append(make("span", "block-table", [" [block table]"]));
    const running = part("running", `Running: ${frame.running.length}`, key, chips(frame.running));
    const waiting = part("waiting", `Waiting: ${frame.num_waiting}`, "", chips(frame.waiting));
    const [first] = frame.waiting, hidden = frame.num_waiting - frame.waiting.length;
    if (hidden > 0) waiting.lastChild.append(remark(`and ${number(hidden)} more`));
    if (first) waiting.append(make("div", "remark why", [`${who(first).label}, first in line, ${why(first, frame)}`]));
    return [running, waiting];
  }

  function share(className, amount, total) {
    const node = make("span", className, [], { amount });
    node.style.width = `${100 * amount / total}%`;
    return node;
  }

  // Of a large pool: the shared blocks, then each request's newest in turn, then findable ones.
  function blocksThatMatter({ shared_blocks, running, findable_blocks = [] }) {
    const chosen = new Set(Object.keys(shared_blocks).map(Number));
    for (let back = 1; back <= SMALL_POOL && chosen.size < SMALL_POOL; back++) {
      for (const { blocks } of running) if (back <= blocks.length) chosen.add(blocks.at(-back));
    }
    const inUse = [...chosen].slice(0, SMALL_POOL).sort((a, b) => a - b);
    return [...inUse, ...findable_blocks].slice(0, SMALL_POOL);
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
    const parts = [...queues(frame, who), pool(frame, who)];
    // The parts stay, and only their contents change, so that one can be scrolled while it is live.
    if (!element.firstChild) element.append(...parts);
    else parts.forEach((part, i) => element.children[i].replaceChildren(...part.childNodes));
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
      .request { padding: 2px 7px; border: 1px solid var(--edge); border-left: 7px solid var(--colour); border-radius: 6px; }
      .request[data-paused=true] { border-style: dashed dashed dashed solid; font-style: italic; }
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
