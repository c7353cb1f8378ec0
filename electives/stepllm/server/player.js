// mountPlayer(element, frames, who) steps through recorded frames. It draws each with drawFrame
// and says what happened in it, one sentence for each event. Without who, labels are the ids.
"use strict";
{
  const MILLISECONDS = 900;  // for each frame while playing
  const MAX_SLACK = 130;  // pixels that a part keeps for itself when it has less to show
  const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7"];
  const ENDINGS = {
    stop: "finished its answer, and gave up its memory",
    length: "reached its length limit, and gave up its memory",
    abort: "was cancelled",
    error: "failed",
  };

  const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
  const same = (a, b) => a.id === b.id && a.index === b.index;

  function byFirstAppearance(frames) {
    const colours = new Map(), label = ({ id, index }) => index ? `${id}/${index}` : id;
    function who(request) {
      const name = label(request);
      if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
      return { label: name, colour: colours.get(name) };
    }
    // Hand them out now, so that no colour depends on the order in which frames are visited.
    for (const { events = [], running, waiting } of frames) {
      [...events, ...running, ...waiting].filter(request => request.id).forEach(who);
    }
    return who;
  }

  function aboutEvent(event, frame, who) {
    const name = event.id ? who(event).label : "A request";
    const found = `${count(event.cached_tokens, "token")} found in the prefix cache`;
    switch (event.kind) {
      case "arrived":
        return `${name} arrived with a prompt of ${count(event.prompt_tokens, "token")}.`;
      case "admitted":
        return event.cached_tokens ? `${name} was admitted, with ${found}.` : `${name} was admitted.`;
      case "preempted":
        return `${name} was preempted: the ${"capacity" in frame ? "cache" : "pool"} was full, and ` +
          (event.swapped ? "its blocks were swapped out." : "it will be recomputed.");
      case "resumed":
        if (event.swapped) return `${name} resumed: its blocks were swapped back in.`;
        if (event.cached_tokens) return `${name} resumed, with ${found}.`;
        return `${name} resumed, and is computed again from its first token.`;
      case "forked":
        return `${name} was forked: it shares the blocks of its prompt.`;
      case "copied":
        return `${name} had to write to shared block ${event.source}, so it took a copy: block ${event.target}.`;
      case "ended":
        return `${name} ${ENDINGS[event.reason] ?? "ended"}.`;
    }
  }

  // One token in and one token out is the usual thing, and gets no sentence of its own.
  function aboutChunk(entry, frame, who) {
    const { tokens, generated, drafts, accepted } = entry, name = who(entry).label;
    if (drafts) {
      return `${name} computed ${count(tokens - drafts, "token")} and ${count(drafts, "draft")}: ` +
        `${accepted} accepted, so it gained ${count(generated, "token")}.`;
    }
    const request = frame.running.find(other => same(other, entry));
    if (!generated && request) {
      const behind = request.prompt_tokens + request.output_tokens - request.computed_tokens;
      return `${name} computed a chunk of ${count(tokens, "token")}, with ${behind} still to go.`;
    }
    if (generated && tokens > 1) return `${name} computed ${tokens} tokens, and gained a new one.`;
  }

  function sentences(frame, who) {
    const { events = [], batch = [] } = frame;
    const told = events.map(event => [event.kind, aboutEvent(event, frame, who)]);
    // The forward call comes after the scheduler's decisions, and before forks and endings.
    const call = events.findLastIndex(event => !["forked", "ended"].includes(event.kind)) + 1;
    told.splice(call, 0, ...batch.map(entry => ["batch", aboutChunk(entry, frame, who)]));
    const said = told.filter(([, text]) => text);
    if (said.length) return said;
    const usual = "Each request in the batch computed one token, and gained a new one.";
    return [["quiet", batch.length ? usual : "Nothing is being computed."]];
  }

  window.mountPlayer = (element, frames, who = byFirstAppearance(frames)) => {
    element.innerHTML = `
      <div class="player" tabindex="0" role="group" aria-label="A recorded run. Arrow keys step, and space plays.">
        <div class="controls">
          <button type="button" class="previous" aria-label="Previous step">←</button>
          <button type="button" class="play">Play</button>
          <button type="button" class="next" aria-label="Next step">→</button>
          <span class="position"></span>
          <input class="scrubber" type="range" min="0" value="0" aria-label="Step">
        </div>
        <ul class="sentences" aria-live="polite"></ul>
        <div class="frame"></div>
      </div>`;
    const player = element.firstElementChild, find = name => player.querySelector(`.${name}`);
    const last = frames.length - 1;
    let at = 0, timer = null, tallest = [], width = 0;

    function show(index) {
      at = Math.max(0, Math.min(last, index));
      player.dataset.at = find("scrubber").value = at;
      find("position").textContent = `step ${frames[at].step} of ${frames[last].step}`;
      find("scrubber").setAttribute("aria-valuetext", find("position").textContent);
      find("sentences").replaceChildren(...sentences(frames[at], who).map(([kind, textContent]) => {
        const item = Object.assign(document.createElement("li"), { textContent });
        item.dataset.kind = kind;
        return item;
      }));
      drawFrame(find("frame"), frames[at], who);
      holdStill();
    }

    // Parts keep their height, so that what lies below does not bob up and down at every step.
    function holdStill() {
      if (width !== player.clientWidth) [width, tallest] = [player.clientWidth, []];
      [find("sentences"), ...find("frame").children].forEach((part, i) => {
        part.style.minHeight = "";
        tallest[i] = Math.min(MAX_SLACK, Math.max(tallest[i] ?? 0, part.offsetHeight));
        part.style.minHeight = `${tallest[i]}px`;
      });
    }

    function pause() {
      clearInterval(timer);
      timer = null;
      find("play").textContent = "Play";
    }

    function toggle() {
      if (timer) return pause();
      show(at === last ? 0 : at + 1);
      if (at === last) return;
      find("play").textContent = "Pause";
      timer = setInterval(() => {
        show(at + 1);
        if (at === last || !player.isConnected) pause();
      }, MILLISECONDS);
    }

    function goTo(index) {
      pause();
      show(index);
    }

    find("scrubber").max = last;
    find("position").style.width = `${8 + 2 * String(frames[last].step).length}ch`;
    find("scrubber").oninput = event => goTo(event.target.valueAsNumber);
    find("previous").onclick = () => goTo(at - 1);
    find("next").onclick = () => goTo(at + 1);
    find("play").onclick = toggle;
    player.onkeydown = event => {
      const target = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
      const plays = event.key === " " && event.target.tagName !== "BUTTON";  // space presses those
      if (event.altKey || event.ctrlKey || event.metaKey || (target === undefined && !plays)) return;
      event.preventDefault();
      event.stopPropagation();  // the page around it may turn on an arrow key
      plays ? toggle() : goTo(target);
    };
    show(0);
  };

  document.head.append(Object.assign(document.createElement("style"), { textContent: `
    .player {
      padding: 12px; border: 1px solid var(--line, #8886); border-radius: 10px;
      background: var(--card, Canvas); color: var(--ink, CanvasText); font: 14px/1.4 system-ui, sans-serif;
      &:focus-visible { outline: 2px solid var(--accent, #0072b2); }
      .controls { display: flex; flex-wrap: wrap; align-items: center; gap: 6px; }
      .controls button { width: 44px; height: 36px; padding: 0; border: 1px solid var(--line, #8886); border-radius: 7px; background: none; color: inherit; font: inherit; cursor: pointer; }
      .controls .play { width: 64px; font-weight: 600; }
      .position { font-variant-numeric: tabular-nums; white-space: nowrap; }
      .scrubber { flex: 1 1 200px; min-width: 0; height: 28px; margin: 0; padding: 0; accent-color: var(--accent, #0072b2); }
      .sentences { box-sizing: border-box; min-height: 4.2em; max-height: 14em; margin: 8px 0; padding: 0 0 0 10px; border-left: 3px solid var(--accent, #0072b2); overflow-y: auto; list-style: none; }
      .sentences li { margin: 0; overflow-wrap: anywhere; }
    }` }));
}
