package fake

import (
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"strings"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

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
		return to.object(s.cluster.CSRsAs(who.name, who.groups...).Create(to.request.Context(), &request, metav1.CreateOptions{}))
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
	chain := r.TLS.PeerCertificates
	if len(chain) > 0 {
		s.cluster.mu.Lock()
		options := x509.VerifyOptions{
			Roots: s.cluster.Roots(), Intermediates: x509.NewCertPool(), CurrentTime: s.cluster.now(),
			KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}
		s.cluster.mu.Unlock()
		for _, intermediate := range chain[1:] {
			options.Intermediates.AddCert(intermediate)
		}
		if _, err := chain[0].Verify(options); err == nil {
			return caller{chain[0].Subject.CommonName, chain[0].Subject.Organization}, nil
		}
	}
	token, hasToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if user, known := s.tokens.Load(token); known {
		return user.(caller), nil
	}
	if len(chain) == 0 && !hasToken {
		return caller{}, apierrors.NewForbidden(requestResource(), "", errors.New(`user "system:anonymous" may do nothing`))
	}
	return caller{}, apierrors.NewUnauthorized("Unauthorized")
}
