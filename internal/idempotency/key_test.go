package idempotency

import (
	"regexp"
	"strconv"
	"testing"
)

var (
	validKey = regexp.MustCompile(`^[ -~]{1,255}$`)
	// RFC 9651, 3.3.3, and what follows the string.
	quotedKey = regexp.MustCompile(`^("(?:[ !#-\[\]-~]|\\["\\])*")((?s:.*))$`)
)

// A key is the bare text, or the string that the text begins with, and its quoted form names it too.
func FuzzKey(f *testing.F) {
	for _, seed := range []string{"order-1", `"order-1"`, `"a\"b\\";p=1`, `"a\n"`, `"a"b`, `""`, `a"`, "é", `"a";p=%"%`, `"a";p=@`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		want, rest := value, ""
		if match := quotedKey.FindStringSubmatch(value); match != nil {
			want, _ = strconv.Unquote(match[1])
			rest = match[2]
		} else if value != "" && value[0] == '"' {
			want = ""
		}
		key, err := parseKey(value)
		if err != nil {
			if validKey.MatchString(want) && rest == "" {
				t.Fatalf("%q is refused", value)
			}
			return
		}
		if again, _ := parseKey(strconv.Quote(key)); key != want || !validKey.MatchString(key) || again != key {
			t.Fatalf("%q is the key %q, and quoted %q; want %q", value, key, again, want)
		}
	})
}
