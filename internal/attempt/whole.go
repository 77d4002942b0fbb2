package attempt

import "net/http"

// WholeWriter writes an answer of our own. Like the proxy, it breaks the answer
// off when a write fails, as at a deadline. Otherwise HTTP/3 would end the stream
// as if the part that got through were all.
type WholeWriter struct{ http.ResponseWriter }

func (w WholeWriter) Write(p []byte) (int, error) {
	if _, err := w.ResponseWriter.Write(p); err != nil {
		panic(http.ErrAbortHandler)
	}
	return len(p), nil
}
