// On a phone, manual.css shows each row of a wordy table as a card, and each cell under its column's name.
document.addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll("article table")) {
    const heads = [...table.querySelectorAll("th")].map((head) => head.textContent.trim());
    for (const cell of table.querySelectorAll("td")) {
      cell.dataset.column = heads[cell.cellIndex];
      cell.classList.toggle("empty", !cell.textContent.trim());
    }
    const longest = Math.max(...[...table.rows].map((row) => row.textContent.length));
    table.classList.toggle("wordy", longest > 80);
  }
});
