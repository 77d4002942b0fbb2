package attempt

import (
	"reflect"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// logLazily has our copy of a proxy encode a request for its log only when it
// logs something. Otherwise it does so for every request, which takes 3% of its
// time with one header and more with a browser's. The lines stay the same.
func logLazily(h *reverseproxy.Handler) {
	if logger := loggerOf(h); logger != nil && *logger != nil {
		*logger = (*logger).WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return lazyCore{core} }))
	}
}

// loggerOf returns an unexported field, or nil under a Caddy that has changed it.
func loggerOf(h *reverseproxy.Handler) **zap.Logger {
	field := reflect.ValueOf(h).Elem().FieldByName("logger")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*zap.Logger]() {
		return nil
	}
	return (**zap.Logger)(field.Addr().UnsafePointer())
}

type lazyCore struct{ zapcore.Core }

func (c lazyCore) With(fields []zapcore.Field) zapcore.Core {
	return zapcore.NewLazyWith(c.Core, fields)
}
