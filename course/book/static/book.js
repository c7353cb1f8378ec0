// A chapter carries each recorded run as JSON. The server's own player shows it.
addEventListener("DOMContentLoaded", () => {
  for (const place of document.querySelectorAll(".replay")) {
    const { frames } = JSON.parse(place.querySelector("script").textContent);
    mountPlayer(place.appendChild(document.createElement("div")), frames);
  }
});
