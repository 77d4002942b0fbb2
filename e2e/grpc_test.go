package e2e

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/caddybreaker/caddy-breaker/internal/testkit"
)

// grpcLane is a grpc-go client and server with Caddy between them.
type grpcLane struct {
	*lane
	conn   *grpc.ClientConn
	server *grpc.Server
	calls  *atomic.Int64
}

// serveGRPC echoes each message of any method, except for these:
// "fail N" ends the call with code N, "late N" sends the headers first, and
// "hang" never answers.
func serveGRPC(stream grpc.ServerStream) error {
	for {
		var msg wrapperspb.StringValue
		if err := stream.RecvMsg(&msg); errors.Is(err, io.EOF) {
			stream.SetTrailer(metadata.Pairs("x-cost", "7"))
			return nil
		} else if err != nil {
			return err
		}
		verb, number, _ := strings.Cut(msg.GetValue(), " ")
		code, _ := strconv.Atoi(number)
		switch verb {
		case "late":
			_ = stream.SendHeader(nil)
			fallthrough
		case "fail":
			return status.Error(codes.Code(code), "from the upstream")
		case "hang":
			<-stream.Context().Done()
			return status.FromContextError(stream.Context().Err()).Err()
		}
		if err := stream.SendMsg(&msg); err != nil {
			return err
		}
	}
}

func startGRPCLane(t *testing.T, breaker string) grpcLane {
	t.Helper()
	g := grpcLane{calls: new(atomic.Int64)}
	g.server = grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		g.calls.Add(1)
		return serveGRPC(stream)
	}))
	listener := loopbackListener(t)
	go func() { _ = g.server.Serve(listener) }()
	t.Cleanup(g.server.Stop)

	backend := testkit.Var("backend", "h2c://"+listener.Addr().String())
	g.lane = startLane(t, laneSpec{wire: wireH2, breaker: breaker, options: []testkit.Option{backend}})
	conn, err := grpc.NewClient("passthrough:///"+g.Addr(), grpc.WithTransportCredentials(credentials.NewTLS(g.tlsConfig())))
	g.check(err)
	t.Cleanup(func() { _ = conn.Close() })
	g.conn = conn
	return g
}

func (g grpcLane) context(limit time.Duration) (ctx context.Context, serial string) {
	ctx, cancel := context.WithTimeout(g.t.Context(), limit)
	g.t.Cleanup(cancel)
	serial = g.nextSerial()
	return metadata.AppendToOutgoingContext(ctx, "x-serial", serial), serial
}

// unary makes a call that must end with the code, and returns its trailers.
func (g grpcLane) unary(method, text string, want codes.Code) metadata.MD {
	g.t.Helper()
	ctx, serial := g.context(testkit.Patience)
	var reply wrapperspb.StringValue
	var trailer metadata.MD
	err := g.conn.Invoke(ctx, method, wrapperspb.String(text), &reply, grpc.Trailer(&trailer))
	if status.Code(err) != want || err == nil && reply.GetValue() != text {
		g.t.Fatalf("%q: got %q (%v), want %s", text, reply.GetValue(), err, want)
	}
	g.awaitEnd(serial)
	return trailer
}

// openStream returns a two-way stream that has echoed a few messages in lockstep.
func (g grpcLane) openStream(ctx context.Context, method string) grpc.ClientStream {
	g.t.Helper()
	stream, err := g.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	g.check(err)
	for range 3 {
		g.check(g.say(stream, "ping"))
	}
	return stream
}

func (grpcLane) say(stream grpc.ClientStream, text string) error {
	return errors.Join(stream.SendMsg(wrapperspb.String(text)), stream.RecvMsg(new(wrapperspb.StringValue)))
}

func TestGRPCStatusVerdicts(t *testing.T) {
	t.Parallel()
	failures := []codes.Code{codes.Unknown, codes.DeadlineExceeded, codes.Internal, codes.Unavailable, codes.DataLoss}
	g := startGRPCLane(t, tripAtOnce)
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		for place, verb := range map[string]string{"headers": "fail", "trailers": "late"} {
			g.Reset(`{"all":true}`)
			g.unary("/test.Echo/Say", verb+" "+strconv.Itoa(int(code)), code)
			if got, want := g.circuitFor("/").State == "open", slices.Contains(failures, code); got != want {
				t.Errorf("%s in the %s: open is %t, want %t", code, place, got, want)
			}
		}
	}
}

func TestGRPCUnaryPassesTripsAndProbes(t *testing.T) {
	t.Parallel()
	g := startGRPCLane(t, tripAtOnce)
	if trailer := g.unary("/test.Echo/Say", "hello", codes.OK); !slices.Equal(trailer.Get("x-cost"), []string{"7"}) {
		t.Errorf("trailers are %v, want the upstream's x-cost", trailer)
	}
	g.unary("/test.Echo/Say", "late 13", codes.Internal)

	trailer := g.unary("/test.Echo/Say", "hello", codes.Unavailable)
	pushback, _ := strconv.Atoi(strings.Join(trailer.Get("grpc-retry-pushback-ms"), ""))
	if wait := time.Duration(pushback) * time.Millisecond; wait < 55*time.Minute || wait > time.Hour {
		t.Errorf("the refusal's trailers are %v, want a pushback of about an hour", trailer)
	}
	if got := g.calls.Load(); got != 2 {
		t.Errorf("the upstream got %d calls, want 2", got)
	}

	g.unary("/eager/Say", "fail 14", codes.Unavailable)
	g.unary("/eager/Say", "late 14", codes.Unavailable)
	g.wantCircuit("/eager/", "half_open", 2)
	g.unary("/eager/Say", "hello", codes.OK)
	g.wantCircuit("/eager/", "closed", 0)
}

func TestGRPCRefusalIsTrailersOnly(t *testing.T) {
	t.Parallel()
	l := startLane(t, laneSpec{wire: wireH2, breaker: tripAtOnce, site: "handle_errors {; respond sorry; }"})
	l.get("/?status=503")
	for _, contentType := range []string{"application/grpc", "application/grpc+proto"} {
		resp := l.call(http.MethodPost, "/test.Echo/Say", "\x00\x00\x00\x00\x00", "Content-Type: "+contentType, "TE: trailers")
		if resp.Status != http.StatusOK || resp.Body != "" || resp.Header.Get("Grpc-Status") != "14" ||
			!strings.HasPrefix(resp.Header.Get("Content-Type"), "application/grpc") {
			t.Errorf("%s: got %s with %v, want an empty 200 with grpc-status 14", contentType, resp, resp.Header)
		}
	}
}

func TestGRPCStreamVerdicts(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		end      func(grpcLane, grpc.ClientStream, context.CancelFunc)
		state    string
		failures int
	}{
		"ends well": {func(g grpcLane, stream grpc.ClientStream, _ context.CancelFunc) {
			g.check(stream.CloseSend())
			if err := stream.RecvMsg(new(wrapperspb.StringValue)); !errors.Is(err, io.EOF) {
				g.t.Errorf("the stream ended with %v, want EOF", err)
			}
		}, "closed", 0},
		"the caller cancels": {func(_ grpcLane, _ grpc.ClientStream, cancel context.CancelFunc) { cancel() }, "closed", 0},
		"fails in the trailers": {func(g grpcLane, stream grpc.ClientStream, _ context.CancelFunc) {
			if err := g.say(stream, "fail 15"); status.Code(err) != codes.DataLoss {
				g.t.Errorf("the stream ended with %v, want DataLoss", err)
			}
		}, "open", 1},
		"the server dies": {func(g grpcLane, _ grpc.ClientStream, _ context.CancelFunc) { g.server.Stop() }, "open", 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := startGRPCLane(t, tripAtOnce)
			ctx, serial := g.context(testkit.Patience)
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			test.end(g, g.openStream(ctx, "/test.Echo/Chat"), cancel)
			g.awaitEnd(serial)
			g.wantCircuit("/", test.state, test.failures)
		})
	}
}

// A two-way stream never finishes its upload, yet it is as good a probe as any.
func TestGRPCStreamAsProbe(t *testing.T) {
	t.Parallel()
	g := startGRPCLane(t, tripAtOnce)
	g.unary("/eager/Say", "fail 14", codes.Unavailable)
	ctx, _ := g.context(2 * testkit.Patience)
	stream := g.openStream(ctx, "/eager/Chat")
	g.awaitState("/eager/", "closed")
	g.check(g.say(stream, "ping"))
}

func TestGRPCTimeoutCutsAHungCallButNoStream(t *testing.T) {
	t.Parallel()
	g := startGRPCLane(t, tripAtOnce+"; timeout 2s")
	ctx, _ := g.context(testkit.Patience)
	stream := g.openStream(ctx, "/test.Echo/Chat")
	g.unary("/test.Echo/Say", "hang", codes.Unavailable) // what gRPC makes of a 504
	g.wantCircuit("/", "open", 1)
	g.check(g.say(stream, "ping"))
}

// The deadline travels to the server, which may give up before the caller does.
func TestGRPCImpatientCallerOpensNothing(t *testing.T) {
	t.Parallel()
	g := startGRPCLane(t, tripAtOnce)
	g.unary("/test.Echo/Say", "hello", codes.OK)
	for _, limit := range []string{"1n", "20m"} {
		g.call(http.MethodPost, "/test.Echo/Say", "\x00\x00\x00\x00\x06\x0a\x04hang",
			"Content-Type: application/grpc", "TE: trailers", "Grpc-Timeout: "+limit)
		g.wantCircuit("/", "closed", 0)
	}
}
