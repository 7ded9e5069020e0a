"use strict";
// Each search box hides the items of its list that lack one of the words.
for (const box of document.querySelectorAll("input[data-list]")) {
  const items = [...document.querySelectorAll(`#${box.dataset.list} .item`)];
  const texts = items.map((item) => item.textContent.toLowerCase());
  const total = box.parentElement.querySelector("output");
  const search = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    let shown = 0;
    items.forEach((item, index) => {
      item.hidden = !words.every((word) => texts[index].includes(word));
      shown += !item.hidden;
    });
    total.textContent = `${shown} of ${items.length}`;
  };
  box.addEventListener("input", search);
  box.parentElement.hidden = false;
  search();
}
