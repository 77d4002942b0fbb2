// The dialog behind every button. Rows move as states change, so each action
// first names what it will touch.
import {call} from './api.js';
import {$, rescueFocus, write} from './dom.js';
import {count, selection} from './format.js';

const dialog = $('#dialog'), form = $('form', dialog);
let perform, opener, busy, toastTimer;

function ask({title, target, text = '', confirm, holding = false}, action) {
	write(dialog, {'#dialog-title': title, '#dialog-text': text, '#confirm': confirm, '#dialog-error': ''});
	$('#dialog-target').textContent = target.join('\n');
	$('#hold-fields').hidden = !holding;
	[perform, opener] = [action, document.activeElement];
	dialog.showModal();
	$(holding ? ':checked' : '#confirm', dialog).focus();
}

async function reset(request) {
	const done = await call('reset', request);
	const rest = done.wider ? ' A hold stays in force for any other circuits that it covers.' : '';
	return `Reset ${count(done.reset, 'circuit')}${done.lifted ? ` and lifted ${count(done.lifted, 'hold')}` : ''}.${rest}`;
}

export const askReset = selector => ask({
	title: 'Reset?', target: selection(selector), confirm: 'Reset',
	text: 'Traffic flows at once, and any hold here is lifted. If the upstream is still failing, the circuit opens again.',
}, () => reset(selector));

export const askLift = ({breaker, route, key}) => ask({
	title: 'Lift this hold?', target: selection({breaker, route, key}), confirm: 'Lift hold',
	text: 'These circuits are reset and lose their holds. They start closed, and open if their upstream fails.',
}, () => reset({breaker, route, key}));

export const askResetAll = () => ask({
	title: 'Reset every circuit?', target: selection({}), confirm: 'Reset all',
	text: 'Traffic flows at once to every upstream, whatever the filter shows. Holds stay. Circuits whose upstream is still failing open again.',
}, () => reset({all: true}));

const holdLabel = () => form.elements.state.value === 'open' ? 'Hold open' : 'Hold closed';

export function askHold(selector, state) {
	form.reset();
	form.elements.state.value = state === 'closed' ? 'open' : 'close';
	ask({title: 'Override the breaker', target: selection(selector), confirm: holdLabel(), holding: true}, async () => {
		const fields = Object.fromEntries(new FormData(form));
		const hold = await call(fields.state, {...selector, for: fields.for || undefined, reason: fields.reason});
		return `Held ${hold.state} ${fields.for ? `for ${fields.for}` : 'until a reset'}.`;
	});
}

$('#cancel').onclick = () => dialog.close();
$('#hold-fields').onchange = () => write(dialog, {'#confirm': holdLabel()});
dialog.onclose = () => rescueFocus(opener);

form.onsubmit = async event => {
	event.preventDefault();
	if (busy) return;
	busy = true;
	try {
		toast(await perform());
		dialog.close();
		dispatchEvent(new Event('acted'));
	} catch (failure) {
		write(dialog, {'#dialog-error': failure.message});
		if (!dialog.open) toast(failure.message);
	} finally {
		busy = false;
	}
};

function toast(text) {
	write(document, {'#toast': text});
	clearTimeout(toastTimer);
	toastTimer = setTimeout(() => write(document, {'#toast': ''}), 6000);
}
