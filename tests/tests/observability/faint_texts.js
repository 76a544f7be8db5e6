// Run inside the page by its tests.

/** WCAG's relative luminance of colours painted one over another. */
function luminance(colours) {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  for (const colour of colours) {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
  }
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
}

const backgrounds = (element) =>
  element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : [];

/** Each visible text whose contrast with what is behind it is below 4.5 to 1. */
window.faintTexts = () =>
  [...document.body.querySelectorAll("*")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some((node) => node.data?.trim()))
    .filter((element) => {
      const behind = backgrounds(element);
      const ink = getComputedStyle(element)[element instanceof SVGElement ? "fill" : "color"];
      const [dark, light] = [luminance(behind), luminance([...behind, ink])].sort((a, b) => a - b);
      return (light + 0.05) / (dark + 0.05) < 4.5;
    })
    .map((element) => element.textContent);
