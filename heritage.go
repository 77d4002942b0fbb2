package caddybreaker

// heritage finds the state that a new config's route carries on.
type heritage struct {
	byIdentity map[identity]*route // the running config's, until the new one has made its own
	byLabel    map[[2]string]*route
}

// newHeritage has room for a config of about size routes.
func newHeritage(running []*route, size int) *heritage {
	h := &heritage{make(map[identity]*route, size), make(map[[2]string]*route, len(running))}
	for _, r := range running {
		h.byIdentity[r.identity], h.byLabel[[2]string{r.breaker, r.label}] = r, r
	}
	return h
}

// routeFor returns a route, and whether it is the config's first with its state.
func (h *heritage) routeFor(name routeName, s *settings, app *App) (r *route, isFirst bool, err error) {
	earlier := h.byIdentity[name.identity]
	if same := h.byLabel[[2]string{name.breaker, name.label}]; earlier == nil && same != nil && same.identity.key == name.identity.key {
		earlier = same // only its upstreams have changed
	}
	r, err = newRoute(name, s, earlier, app)
	h.byIdentity[name.identity] = r
	return r, earlier == nil || earlier.app != app, err
}
