// Choosing a step anywhere shows it everywhere: in the graph, in the source, and as IR and code.
let current = null;
const stepsOf = (element) => (element.dataset.steps || element.dataset.of).split(" ");

function choose(step, clicked) {
  current = step;
  for (const article of document.querySelectorAll("article")) article.hidden = article.id !== step;
  for (const element of document.querySelectorAll("[data-steps], [data-of]")) {
    element.classList.toggle("chosen", stepsOf(element).includes(step));
  }
  for (const pane of document.querySelectorAll("nav, #source")) {
    const first = pane.querySelector(".chosen[data-steps]");
    if (first && !pane.contains(clicked)) {
      pane.scrollTop += first.getBoundingClientRect().top - pane.getBoundingClientRect().top - pane.clientHeight / 3;
    }
  }
}

document.addEventListener("click", (event) => {
  const element = event.target.closest("[data-steps]");
  if (!element) return;
  const steps = stepsOf(element);  // a line that is in several kernels cycles through them
  choose(steps[(steps.indexOf(current) + 1) % steps.length], element);
});

const first = document.querySelector("article");
if (first) choose(first.id, null);
