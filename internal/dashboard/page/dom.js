// Updates in place, so that focus and selected text survive them.
import {visible} from './format.js';

export const $ = (selector, within = document) => within.querySelector(selector);

// write takes texts by selector. It is how data gets into the page.
export function write(within, texts) {
	for (const [selector, value] of Object.entries(texts)) {
		const node = $(selector, within), text = visible(value);
		if (node.textContent !== text) node.textContent = text;
	}
}

// rescueFocus gives a keyboard a place to go on from when its element has gone.
export function rescueFocus(element) {
	if (!element.checkVisibility()) $('#headline').focus({preventScroll: true});
}

// A List is the rows of a section, of which it shows the first few until asked for more.
export class List {
	#rows = new Map();
	#latest = [[]];

	constructor(name, {limit, idOf, fill, template = name}) {
		Object.assign(this, {limit, idOf, fill, section: $(`#${name}`), template: $(`#${template}-row`).content.firstElementChild});
		$('.more', this.section).onclick = () => {
			const firstNew = this.limit;
			this.limit = Infinity;
			this.show(...this.#latest);
			($('.rows', this.section).children[firstNew]?.querySelector('button') ?? $('h2', this.section)).focus({preventScroll: true});
		};
	}

	// show passes context on to fill.
	show(items, context) {
		this.#latest = [items, context];
		const body = $('.rows', this.section), rows = new Map();
		const focused = [...this.#rows.values()].find(row => row.contains(document.activeElement));
		for (const item of items) {
			const id = this.idOf(item), known = this.#rows.get(id);
			if (rows.has(id) || rows.size >= this.limit && !(known && known === focused)) continue;
			rows.set(id, known ?? this.template.cloneNode(true));
			this.fill(rows.get(id), item, context);
		}
		for (const [id, row] of this.#rows) {
			if (!rows.has(id)) row.remove();
		}
		this.#rows = rows;

		// Moving a node takes its focus away, so the others move around that one.
		let next = body.firstElementChild;
		for (const row of rows.values()) {
			if (row === next || row === focused) next = row.nextElementSibling;
			else body.insertBefore(row, next);
		}
		// Not to the next row, where a second Enter would act on another circuit.
		if (focused && !focused.isConnected) $('h2', this.section).focus({preventScroll: true});

		$('.more', this.section).hidden = items.length <= Math.max(rows.size, this.limit);
		write(this.section, {'.more': `Show all ${items.length.toLocaleString('en')}`});
		$('.empty', this.section)?.toggleAttribute('hidden', items.length > 0);
	}
}
