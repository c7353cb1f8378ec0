// A chapter carries each recorded run as JSON. The server's own player shows it.
addEventListener("DOMContentLoaded", () => {
  for (const place of document.querySelectorAll(".replay")) {
    const { frames } = JSON.parse(place.querySelector("script").textContent);
    mountPlayer(place.appendChild(document.createElement("div")), frames);
  }
});

// On a narrow screen, a picture that was shrunk can be enlarged, and whatever is cut off says so.
addEventListener("load", () => {
  for (const picture of document.querySelectorAll("article img")) {
    const frame = Object.assign(document.createElement("span"), { className: "picture" });
    const button = Object.assign(document.createElement("button"), { className: "enlarge", textContent: "Enlarge" });
    picture.replaceWith(frame);
    frame.append(picture);
    frame.after(button);
    picture.onclick = button.onclick = () => {
      if (!button.hidden) button.textContent = frame.classList.toggle("large") ? "Shrink" : "Enlarge";
    };
    whenResized(frame, () => (button.hidden = frame.clientWidth > 0.85 * picture.naturalWidth));
  }
  for (const box of document.querySelectorAll("div.math, .pst-scrollable-table-container, .picture")) {
    const cue = Object.assign(document.createElement("small"), { className: "cue", textContent: "Scroll for the rest →" });
    box.after(cue);
    whenResized(box, () => (cue.hidden = box.scrollWidth <= box.clientWidth + 1));
  }
});

function whenResized(box, update) {
  const observer = new ResizeObserver(update);
  for (const element of [box, ...box.children]) observer.observe(element);
}

// The theme leaves a drawer open after a link to a place on the same page.
addEventListener("click", (event) => event.target.closest("dialog a")?.closest("dialog").close());
