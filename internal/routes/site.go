package routes

import (
	"net"
	"reflect"
	"strconv"
	"sync"

	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A Site is the Caddyfile block around a directive.
type Site struct {
	id        uintptr
	addresses []string
	// mapWords returns the words on the block's map lines, or nil if maps may come from elsewhere too.
	mapWords func() map[string]bool
}

// SiteOf reads the block that helper is in. Caddy exports no way to, so it takes
// reflection; should the field go, the Site is empty and a test says so.
func SiteOf(helper httpcaddyfile.Helper) Site {
	block := reflect.ValueOf(helper).FieldByName("parentBlock")
	if block.Kind() != reflect.Struct {
		return Site{}
	}
	// A block is read once, however many directives it has.
	const lastRead = "circuit_breaker.site"
	segments := block.FieldByName("Segments")
	site, _ := helper.State[lastRead].(Site)
	if site.id != segments.Pointer() {
		site = Site{id: segments.Pointer(), addresses: texts(block.FieldByName("Keys"))}
		if !helper.IsNamedRoute() {
			site.mapWords = sync.OnceValue(func() map[string]bool { return mapWordsIn(segments) })
		}
		helper.State[lastRead] = site
	}
	return site
}

func texts(tokens reflect.Value) (texts []string) {
	for _, token := range tokens.Seq2() {
		texts = append(texts, token.FieldByName("Text").String())
	}
	return texts
}

func mapWordsIn(segments reflect.Value) map[string]bool {
	words := make(map[string]bool)
	onMapLine := false
	for _, segment := range segments.Seq2() {
		for _, word := range texts(segment) {
			if word == "invoke" {
				return nil
			}
			if onMapLine {
				words[word] = true
			}
			onMapLine = word == "map" || onMapLine && word != "{"
		}
	}
	return words
}

// siteAddress writes an address as people do: without a default port.
func siteAddress(host, port string) string {
	if host != "" && (port == "" || port == "80" || port == "443") {
		return host
	}
	return net.JoinHostPort(host, port)
}

// SharedAddress returns the first address of a site that has several, and
// otherwise nothing. In JSON they become unrelated routes, even servers.
func (s Site) SharedAddress() string {
	if len(s.addresses) < 2 {
		return ""
	}
	address, err := httpcaddyfile.ParseAddress(s.addresses[0])
	if err != nil {
		return "" // Caddy reports it
	}
	address = address.Normalize()
	if address.Port == "" {
		if address.Port = "443"; address.Scheme == "http" {
			address.Port = "80"
		}
	}
	return siteAddress(address.Host, address.Port)
}

// MayMap reports whether a map directive might define a placeholder for this
// block. [Surrounder.IsMapped] has the last word; this one is early enough to give a line number.
func (s Site) MayMap(placeholder string) bool {
	return s.mapWords == nil || s.mapWords() == nil || s.mapWords()["{"+placeholder+"}"]
}

// KeepApart gives a directive in a named route a group of its own. Otherwise Caddy
// may merge it with the proxy into one route, and then keeps only the first handler.
func KeepApart(helper httpcaddyfile.Helper, values []httpcaddyfile.ConfigValue) []httpcaddyfile.ConfigValue {
	const counter = "circuit_breaker.groups"
	for i, value := range values {
		if route, ok := value.Value.(caddyhttp.Route); ok && helper.IsNamedRoute() {
			n, _ := helper.State[counter].(int)
			helper.State[counter], route.Group = n+1, "circuit_breaker"+strconv.Itoa(n)
			values[i].Value = route
		}
	}
	return values
}
