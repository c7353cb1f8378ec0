// Two changes to Sphinx's search, which is loaded after this file and starts after this listener.
document.addEventListener("DOMContentLoaded", () => {
  // A page that is named after the query comes first, and a chapter before the manual's page.
  const letters = (text) => text.toLowerCase().replace(/^(the|an?) |[^\p{L}\p{N}]/gu, "");
  Scorer.score = ([page, title, anchor, , score]) => {
    const query = letters(new URLSearchParams(location.search).get("q"));
    const names = anchor ? [] : [title, page.split("/").pop()].map(letters);
    const fit = Math.max(0, ...names.map((name) => name.includes(query) && query.length / name.length));
    return fit ? 20 + 100 * fit - page.startsWith("docs/") : score;
  };

  // A snippet is taken from the page's prose, not from the theme's menus or from a diagram.
  Search.htmlToText = (html, anchor) => {
    const article = new DOMParser().parseFromString(html, "text/html").querySelector("article");
    for (const noise of article.querySelectorAll(".headerlink, .no-search, h1, .brief, script, style")) noise.remove();
    return ((anchor && article.querySelector(anchor)) || article).textContent.replace(/\s+/g, " ");
  };
});
