// Keeps the latest view, and draws it every second so that countdowns run.
import {askResetAll} from './actions.js';
import {call} from './api.js';
import {showTimeline, showTraffic} from './charts.js';
import {isFailing, showLists, troubled} from './circuits.js';
import {$, rescueFocus, write} from './dom.js';
import {clock, count, visible} from './format.js';

// After this long without a new view, the page stops calling itself live.
const slowAfter = 6000;

const nothing = {routes: [], circuits: [], traffic: [], timeline: [], events: [], other_holds: []};
let view = nothing, receivedAt = Date.now(), failure, asking, askAgain, timer;

async function poll() {
	askAgain = asking;
	if (asking) return;
	asking = true;
	clearTimeout(timer);
	try {
		const latest = await call(`view?seen=${view.version ?? ''}`);
		if (latest) [view, receivedAt] = [{...nothing, ...latest}, Date.now()];
		failure = view.error && {title: 'Can’t read Caddy', message: view.error};
	} catch (error) {
		failure = error;
	}
	asking = false;
	timer = setTimeout(poll, askAgain ? 0 : document.hidden ? 10_000 : 1000);
	draw();
}

const sentence = text => text.replace(/^\p{Ll}(?=[\p{Ll}’']*\s)/u, first => first.toUpperCase()).replace(/[^.?]$/, '$&.');

// summary returns the tone, the headline and the advice.
function summary() {
	if (failure) {
		const shown = view.as_of ? ` Below is how things stood at ${clock(view.as_of, Date.now())}.` : '';
		return ['bad', failure.title, sentence(failure.message) + shown];
	}
	if (!view.as_of) return ['', 'Reading the circuits…', ''];
	if (!view.routes.length) return ['', 'No circuits', 'No circuit_breaker in the running config covers a proxy.'];

	const all = troubled(view), having = (...standings) => all.filter(c => standings.includes(c.standing)).length;
	const open = having('open', 'half_open'), heldOpen = having('held_open'), heldClosed = having('held_closed'), shadow = having('shadow');
	const are = n => `${view.omitted && view.circuits.every(c => c.state !== 'closed') ? 'At least ' : ''}${count(n, 'circuit')} ${n === 1 ? 'is' : 'are'}`;
	if (open) {
		return ['bad', `${are(open)} open${heldOpen ? `, and ${heldOpen.toLocaleString('en')} held open` : ''}`,
			'An open circuit refuses requests to spare a failing upstream. Fix the cause below: it then closes by itself at its next probe, or at once if you reset it.'];
	}
	if (heldOpen) return ['held', `${are(heldOpen)} held open`, 'An operator’s hold refuses these requests until it ends or is lifted. No probes are sent.'];
	if (heldClosed) return ['held', `${are(heldClosed)} held closed`, 'No circuit is refusing requests. Those held closed can’t open, however many requests fail.'];
	if (shadow) return ['warn', `${count(shadow, 'circuit')} would be open`, 'Under shadow a breaker only observes, so clients get the upstream’s own answers.'];
	return closedSummary();
}

function closedSummary() {
	const headline = 'All circuits are closed';
	// The last rate or two may be from before a circuit closed.
	if (view.traffic.length >= 3 && view.traffic.slice(-3).every(sample => sample.refused > 0)) {
		return ['warn', headline, 'Requests are refused all the same, by a full bulkhead or during a ramp: see the routes below.'];
	}
	const failing = [...view.routes, ...view.circuits].some(isFailing);
	return ['good', headline, `Requests reach their upstreams on ${count(view.routes.length, 'route')}.${failing ? ' Some have failed lately: see the routes below.' : ''}`];
}

function pill(selector, text, tone) {
	write(document, {[selector]: text});
	$(selector).dataset.tone = tone;
}

function matcher() {
	const words = $('#filter').value.toLowerCase().split(/\s+/).filter(Boolean);
	return item => words.every(word => visible([item.breaker, item.route, item.key, item.cause, item.last_failure, item.reason].join(' ')).toLowerCase().includes(word));
}

function draw() {
	const [tone, headline, advice] = summary(), age = Date.now() - receivedAt, focused = document.activeElement;
	document.title = `${headline} · Circuit breakers`;
	write(document, {'#headline': headline, '#advice': advice, '#address': view.address ?? ''});
	$('#summary').dataset.tone = tone;
	document.body.classList.toggle('stale', Boolean(failure));
	if (failure) pill('#link', 'Not live', 'bad');
	else if (age > slowAfter) pill('#link', 'Waiting for Caddy', 'warn');
	else if (view.as_of) pill('#link', 'Live', 'good');
	pill('#redis', `Redis ${view.redis}`, view.redis === 'up' ? 'good' : 'bad');
	$('#redis').hidden = !view.redis || Boolean(failure);
	$('#redis-down').hidden = view.redis !== 'down' || Boolean(failure);
	$('#reset-all').hidden = Boolean(failure) || troubled(view).filter(c => !c.hold).length < 2;
	$('#data').hidden = !view.routes.length && !view.other_holds.length;

	if (view.as_of) {
		// Times run by Caddy's clock, and stand still while it can't be read.
		const now = failure ? Date.parse(view.as_of) : Date.parse(view.now) + age, matches = matcher();
		showLists(view, now, matches);
		showTraffic(view);
		showTimeline(view, now, matches);
	}
	rescueFocus(document.activeElement === document.body ? focused : document.activeElement);
}

$('#filter').oninput = $('#window').onchange = draw;
$('#reset-all').onclick = askResetAll;
addEventListener('keydown', event => {
	if (event.key === '/' && !event.ctrlKey && !event.metaKey && !event.target.closest('input, dialog')) {
		event.preventDefault();
		$('#filter').focus();
	}
});
for (const event of ['acted', 'hashchange', 'visibilitychange']) addEventListener(event, poll);
setInterval(() => asking && draw(), 1000);
poll();
