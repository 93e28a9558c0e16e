// A viewer is a stack of frames with a slider that selects one. Cards and video players both contain one.
const selectAll = (selector) => document.querySelectorAll(selector);

function showFrame(viewer) {
  const slider = viewer.querySelector("input"), frames = [...viewer.querySelector(".frames").children];
  frames.forEach((frame, index) => (frame.hidden = index !== slider.valueAsNumber));
  // The slider's value is a frame index, so a screen reader needs the latent's value or the time.
  const value = frames[slider.valueAsNumber].dataset.value;
  slider.setAttribute("aria-valuetext", value);
  for (const output of viewer.querySelectorAll("output")) output.value = value;
}

function setFrame(viewer, index) {
  viewer.querySelector("input").value = index;
  showFrame(viewer);
}

for (const viewer of selectAll(".viewer")) {
  const slider = viewer.querySelector("input");
  // A touch can move the slider before the browser recognizes a vertical swipe and cancels the pointer. Undo that.
  let valueBeforeTouch, isScrolling = false;
  slider.addEventListener("pointerdown", () => (valueBeforeTouch = slider.value));
  slider.addEventListener("pointercancel", () => {
    isScrolling = true;
    setFrame(viewer, valueBeforeTouch);
  });
  for (const type of ["touchend", "touchcancel"]) {
    slider.addEventListener(type, () => setTimeout(() => (isScrolling = false)));
  }
  slider.addEventListener("input", () => setFrame(viewer, isScrolling ? valueBeforeTouch : slider.value));
  // On keyboard focus, bring the name, the value and the image into view, and not only the focused control.
  viewer.addEventListener("focusin", (event) => {
    if (event.target.matches(":focus-visible")) viewer.scrollIntoView({ block: "nearest" });
  });
  showFrame(viewer);
}
// After Back, a browser may restore the sliders without an input event.
addEventListener("pageshow", () => selectAll(".viewer").forEach(showFrame));

const timers = new Map(); // of the videos that are playing

function setPlaying(video, isPlaying) {
  const slider = video.querySelector("input"), frameCount = Number(slider.max) + 1;
  clearInterval(timers.get(video));
  timers.delete(video);
  const advance = () => setFrame(video, (slider.valueAsNumber + 1) % frameCount);
  if (isPlaying) timers.set(video, setInterval(advance, video.dataset.frameMs));
  video.querySelector(".play").textContent = isPlaying ? "Pause" : "Play";
}

for (const video of selectAll(".video")) {
  const slider = video.querySelector("input");
  video.querySelector(".play").onclick = () => setPlaying(video, !timers.has(video));
  slider.oninput = slider.onfocus = () => setPlaying(video, false);
  setPlaying(video, !matchMedia("(prefers-reduced-motion: reduce)").matches);
}

document.getElementById("reset").onclick = () => {
  for (const video of selectAll(".video")) setPlaying(video, false);
  for (const viewer of selectAll(".viewer")) setFrame(viewer, viewer.querySelector("input").defaultValue);
};

// Enlarging moves an element into the dialog, where its slider still works. A placeholder keeps the layout.
const dialog = document.querySelector("dialog");
for (const element of selectAll(".enlargeable")) {
  const button = element.querySelector(".enlarge"), placeholder = document.createElement("div");
  button.onclick = () => {
    const image = [...element.querySelectorAll("img")].find((candidate) => candidate.offsetWidth);
    dialog.style.setProperty("--inline-width", `${image.offsetWidth}px`);
    dialog.style.setProperty("--aspect", image.offsetWidth / image.offsetHeight);
    placeholder.style.height = `${element.offsetHeight}px`;
    element.replaceWith(placeholder);
    dialog.append(element);
    dialog.showModal();
    history.pushState({ enlarged: true }, ""); // so that Back closes the dialog and stays in the report
    dialog.onclose = () => {
      placeholder.replaceWith(element);
      button.focus({ preventScroll: true });
      if (history.state?.enlarged) history.back();
    };
  };
  element.addEventListener("click", (event) => {
    if (event.target.matches("img") && !dialog.open) button.click();
  });
}
addEventListener("popstate", () => dialog.close());
