# Sourced by the other scripts: the pinned versions, and how programs get installed.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

caddy_version=v2.11.9
xcaddy_version=v0.4.5
golangci_lint_version=v2.16.0
go_modules=(. bench)

# Programs that only this project needs go to bin/, which git ignores.
export PATH="$PWD/bin:$PATH"

# go_tool PACKAGE VERSION installs a Go program, unless bin/ has that version.
go_tool() {
	local built
	built=$(go version -m "bin/${1##*/}" 2>/dev/null | awk '$1 == "mod" { print $3 }') || true
	[[ $built == "$2" ]] || GOBIN="$PWD/bin" go install "$1@$2"
}

# system_tool PROGRAM [DEBIAN_PACKAGE...] installs a missing program where that
# takes no password, and otherwise says what to install.
system_tool() {
	local program=$1
	command -v "$program" >/dev/null && return
	(($# == 1)) || shift
	if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
		echo "$program is missing: install it (on Debian: apt-get install $*) and run this again" >&2
		return 1
	fi
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

# need_ports PORT... fails if one is in use. Caddy shares a port with another
# Caddy without complaint, and each would get half the requests.
need_ports() {
	local port
	for port in "$@"; do
		if (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
			echo "the demo needs port $port: stop what is listening there (another Caddy?)" >&2
			return 1
		fi
	done
}
