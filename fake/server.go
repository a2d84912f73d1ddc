package fake

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"syscall"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A Server is a Cluster's API over HTTPS, for code that starts from a
// kubeconfig. It knows users by client certificate or bootstrap token. Each may
// create, get, list and watch requests, and a node may read and annotate its own Node.
type Server struct {
	cluster  *Cluster
	listener net.Listener
	http     *http.Server
	stopped  sync.WaitGroup
	tokens   sync.Map // from each accepted token to its caller
}

// Serve answers on listener, which should be on loopback, until [Server.Close].
// With a nil listener it needs no socket, and is reached through [Server.Dial] alone.
func (c *Cluster) Serve(listener net.Listener) *Server {
	if listener == nil {
		listener = newPipeListener()
	}
	s := &Server{cluster: c, listener: listener}
	pair := func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.cas.Load().signing.apiServer, nil }
	s.http = &http.Server{
		Handler:   s.routes(),
		ErrorLog:  slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		TLSConfig: &tls.Config{GetCertificate: pair, ClientAuth: tls.RequestClientCert},
	}
	s.stopped.Go(func() { _ = s.http.ServeTLS(listener, "", "") })
	return s
}

// Close stops the Server and breaks its connections.
func (s *Server) Close() {
	_ = s.http.Close()
	s.stopped.Wait()
}

// Dial connects to the Server, whatever the address. It fits rest.Config.Dial.
func (s *Server) Dial(ctx context.Context, _, _ string) (net.Conn, error) {
	if pipes, ok := s.listener.(*pipeListener); ok {
		return pipes.dial(ctx)
	}
	return new(net.Dialer).DialContext(ctx, s.listener.Addr().Network(), s.listener.Addr().String())
}

// BootstrapKubeconfig returns a kubeconfig with a new bootstrap token.
func (s *Server) BootstrapKubeconfig() []byte {
	random := strings.ToLower(rand.Text())
	return s.kubeconfig(random[:6]+"."+random[6:22], caller{"system:bootstrap:" + random[:6], []string{"system:bootstrappers"}})
}

// AdminKubeconfig returns a kubeconfig with a new token that may also read and patch every Node.
func (s *Server) AdminKubeconfig() []byte { return s.kubeconfig(rand.Text(), caller{name: admin}) }

// RESTConfig is [Server.AdminKubeconfig] as a config that dials the Server, and trusts the CAs of this moment.
func (s *Server) RESTConfig() *rest.Config {
	config := must(clientcmd.RESTConfigFromKubeConfig(s.AdminKubeconfig()))
	config.Dial = s.Dial
	return config
}

func (s *Server) kubeconfig(token string, user caller) []byte {
	s.tokens.Store(token, user)
	return fmt.Appendf(nil, `apiVersion: v1
kind: Config
clusters:
- name: fake
  cluster: {server: "https://%s", certificate-authority-data: %s}
users:
- name: bootstrap
  user: {token: %q}
contexts:
- name: fake
  context: {cluster: fake, user: bootstrap}
current-context: fake
`, s.listener.Addr(), base64.StdEncoding.EncodeToString(s.cluster.CABundle()), token)
}

// RevokeTokens makes every token so far answer 401.
func (s *Server) RevokeTokens() { s.tokens.Clear() }

const pipeHost = "fake.invalid"

// A pipeListener accepts in-memory connections.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPipeListener() *pipeListener {
	return &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *pipeListener) dial(ctx context.Context) (net.Conn, error) {
	client, server := bufferedPipe()
	select {
	case l.conns <- server:
		return client, nil
	case <-l.closed:
	case <-ctx.Done():
	}
	_, _ = client.Close(), server.Close()
	return nil, &net.OpError{Op: "dial", Net: "pipe", Addr: l.Addr(), Err: cmp.Or[error](ctx.Err(), syscall.ECONNREFUSED)}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Net: "pipe", Name: pipeHost + ":443"} }

// bufferedPipe is a net.Pipe on which both ends can write at once, as TLS and
// HTTP/2 do. On a bare net.Pipe each would wait for the other to read.
func bufferedPipe() (a, b net.Conn) {
	a, nearA := net.Pipe()
	b, nearB := net.Pipe()
	relay(nearA, nearB)
	relay(nearB, nearA)
	return a, b
}

func relay(from, to net.Conn) {
	chunks := make(chan []byte, 1024)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 16<<10)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			chunks <- bytes.Clone(buffer[:n])
		}
	}()
	go func() {
		for chunk := range chunks {
			_, _ = to.Write(chunk)
		}
		_ = to.Close()
	}()
}

// A caller is an authenticated user.
type caller struct {
	name   string
	groups []string
}

func (s *Server) routes() http.Handler {
	const requests, nodes = "/apis/certificates.k8s.io/v1/certificatesigningrequests", "/api/v1/nodes"
	mux := http.NewServeMux()
	handle := func(pattern, version, kind string, serve func(reply, caller) error) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			s.cluster.mu.Lock()
			w.Header().Set("Date", s.cluster.now().UTC().Format(http.TimeFormat))
			s.cluster.mu.Unlock()
			to := reply{w, r, version, kind}
			// The whole object goes out all the same, and the client drops all but its metadata.
			if strings.Contains(r.Header.Get("Accept"), "as=PartialObjectMetadata") {
				to.version, to.kind = metav1.SchemeGroupVersion.String(), "PartialObjectMetadata"
			}
			who, err := s.authenticate(r)
			if err == nil {
				err = serve(to, who)
			}
			if err != nil {
				to.fail(err)
			}
		})
	}
	version, kind := certv1.SchemeGroupVersion.String(), kube.CSRs().Kind
	decoder := kube.CSRs().Codecs().UniversalDeserializer()
	handle("POST "+requests, version, kind, func(to reply, who caller) error {
		var request certv1.CertificateSigningRequest
		body, err := io.ReadAll(to.request.Body)
		if err != nil || runtime.DecodeInto(decoder, body, &request) != nil {
			return apierrors.NewBadRequest("the body is not a CertificateSigningRequest")
		}
		return to.object(s.cluster.CSRsAs(who.name, who.groups...).Create(to.request.Context(), &request, metav1.CreateOptions{DryRun: to.request.URL.Query()["dryRun"]}))
	})
	handle("GET "+requests, version, kind, func(to reply, who caller) error {
		return listOrWatch(to, s.cluster.CSRsAs(who.name))
	})
	handle("GET "+requests+"/{name}", version, kind, func(to reply, who caller) error {
		return to.object(s.cluster.CSRsAs(who.name).Get(to.request.Context(), to.request.PathValue("name"), metav1.GetOptions{}))
	})
	handle("GET "+nodes, "v1", "Node", func(to reply, who caller) error {
		own, isNode := strings.CutPrefix(who.name, "system:node:")
		if who.name != admin && (!isNode || to.request.FormValue("fieldSelector") != listwatch.ByName(own)) {
			return notOwnNode()
		}
		return listOrWatch(to, &NodeClient{s.cluster, who.name})
	})
	handle("GET "+nodes+"/{name}", "v1", "Node", func(to reply, who caller) error {
		name := to.request.PathValue("name")
		if who.name != admin && who.name != "system:node:"+name {
			return notOwnNode()
		}
		return to.object((&NodeClient{s.cluster, who.name}).Get(to.request.Context(), name, metav1.GetOptions{}))
	})
	handle("PATCH "+nodes+"/{name}", "v1", "Node", func(to reply, who caller) error {
		name, kind := to.request.PathValue("name"), types.PatchType(to.request.Header.Get("Content-Type"))
		if who.name != admin && who.name != "system:node:"+name {
			return notOwnNode()
		}
		patch, err := io.ReadAll(to.request.Body)
		if err != nil {
			return err
		}
		return to.object((&NodeClient{s.cluster, who.name}).Patch(to.request.Context(), name, kind, patch, metav1.PatchOptions{}))
	})
	const configMaps = "/api/v1/namespaces/{namespace}/configmaps"
	handle("GET "+configMaps, "v1", "ConfigMap", func(to reply, who caller) error {
		return listOrWatch(to, configMapClient{s.cluster, who.name, to.request.PathValue("namespace")})
	})
	handle("GET "+configMaps+"/{name}", "v1", "ConfigMap", func(to reply, who caller) error {
		return to.object(configMapClient{s.cluster, who.name, to.request.PathValue("namespace")}.Get(to.request.Context(), to.request.PathValue("name")))
	})
	handle("GET /api/v1/namespaces/kube-system", "v1", "Namespace", func(to reply, _ caller) error {
		return to.object(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem, UID: types.UID(s.cluster.ID())}}, nil)
	})
	return mux
}

func notOwnNode() error {
	return apierrors.NewForbidden(nodeResource(), "", errors.New("only a node may use a Node, and only its own"))
}

// authenticate runs for each request, and prefers a valid certificate to a token.
func (s *Server) authenticate(r *http.Request) (caller, error) {
	presented := r.TLS.PeerCertificates
	if len(presented) > 0 {
		s.cluster.mu.Lock()
		options := x509.VerifyOptions{
			Roots: s.cluster.Roots(), Intermediates: chain.Pool(presented[1:]), CurrentTime: s.cluster.now(),
			KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}
		s.cluster.mu.Unlock()
		if _, err := presented[0].Verify(options); err == nil {
			return caller{presented[0].Subject.CommonName, presented[0].Subject.Organization}, nil
		}
	}
	token, hasToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if user, known := s.tokens.Load(token); known {
		return user.(caller), nil
	}
	if len(presented) == 0 && !hasToken {
		return caller{}, apierrors.NewForbidden(requestResource(), "", errors.New(`user "system:anonymous" may do nothing`))
	}
	return caller{}, apierrors.NewUnauthorized("Unauthorized")
}

// A reply writes the answer to one HTTP request as JSON, which every client accepts.
type reply struct {
	writer        http.ResponseWriter
	request       *http.Request
	version, kind string
}

func (r reply) typed(object runtime.Object) runtime.Object {
	kind := schema.FromAPIVersionAndKind(r.version, r.kind)
	if _, isStatus := object.(*metav1.Status); isStatus {
		kind = schema.FromAPIVersionAndKind("v1", "Status")
	} else if _, isList := object.(listwatch.List); isList {
		kind.Kind += "List"
	}
	object.GetObjectKind().SetGroupVersionKind(kind)
	return object
}

func (r reply) start(code int) *json.Encoder {
	r.writer.Header().Set("Content-Type", runtime.ContentTypeJSON)
	r.writer.WriteHeader(code)
	return json.NewEncoder(r.writer)
}

func (r reply) object(object runtime.Object, err error) error {
	if err == nil {
		_ = r.start(http.StatusOK).Encode(r.typed(object))
	}
	return err
}

// fail sends an API error as it is. Any other error breaks the exchange, as a network fault does.
func (r reply) fail(err error) {
	failure, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		panic(http.ErrAbortHandler)
	}
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		r.writer.Header().Set("Retry-After", strconv.Itoa(seconds))
	}
	_ = r.start(int(failure.ErrStatus.Code)).Encode(r.typed(failure.ErrStatus.DeepCopy()))
}

func listOrWatch[L listwatch.List](r reply, api listwatch.API[L]) error {
	var options metav1.ListOptions
	if err := metav1.Convert_url_Values_To_v1_ListOptions(new(r.request.URL.Query()), &options, nil); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	if !options.Watch {
		return r.object(api.List(r.request.Context(), options))
	}
	if options.SendInitialEvents != nil {
		return apierrors.NewBadRequest("streaming lists are off") // An informer then lists and watches.
	}
	watcher, err := api.Watch(r.request.Context(), options)
	if err != nil {
		return err
	}
	defer watcher.Stop()
	encoder, controller := r.start(http.StatusOK), http.NewResponseController(r.writer)
	_ = controller.Flush()
	for event := range watcher.ResultChan() {
		_ = encoder.Encode(metav1.WatchEvent{Type: string(event.Type), Object: runtime.RawExtension{Object: r.typed(event.Object)}})
		_ = controller.Flush()
	}
	return nil
}
