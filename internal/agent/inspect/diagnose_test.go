package inspect_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

func TestDiagnose(t *testing.T) {
	renewal := certv1.CertificateSigningRequestSpec{SignerName: certv1.KubeAPIServerClientKubeletSignerName, Username: "system:node:n1"}
	failed := certv1.CertificateSigningRequestStatus{Conditions: []certv1.CertificateSigningRequestCondition{
		{Type: certv1.CertificateApproved, Status: "True"}, {Type: certv1.CertificateFailed, Status: "True", Message: "bad subject"},
	}}
	waiting := certv1.CertificateSigningRequestStatus{Conditions: []certv1.CertificateSigningRequestCondition{{Type: "Waiting", Status: "True", Message: "no pin"}}}
	proven := certv1.CertificateSigningRequest{Spec: renewal}
	proven.Name, proven.Spec.Request = "certrotor-worker-1", testfiles.Read("../../../hostkey/testdata/vector.pem")
	for want, c := range map[string]struct {
		code    int
		request certv1.CertificateSigningRequest
		ahead   time.Duration
		agent   *inspect.Agent
	}{
		"missing_rbac: may not read":          {code: http.StatusForbidden},
		"missing_rbac: may not file":          {code: http.StatusNotFound, agent: &inspect.Agent{Forbidden: true}},
		"certificate_dropped: does not reach": {code: http.StatusNotFound, agent: &inspect.Agent{Forbidden: true, Summary: `User "system:anonymous" cannot`}},
		"not_filed: does not have":            {code: http.StatusNotFound},
		"unauthorized: does not accept":       {code: http.StatusUnauthorized},
		"unauthorized: no agent runs":         {code: http.StatusUnauthorized, agent: new(inspect.Agent)},
		"unreachable: ":                       {code: http.StatusBadGateway},
		"awaiting_approval: selfnodeclient":   {code: http.StatusOK, request: certv1.CertificateSigningRequest{Spec: renewal}},
		"awaiting_approval: no pin":           {code: http.StatusOK, request: certv1.CertificateSigningRequest{Spec: renewal, Status: waiting}},
		"awaiting_approval: --hosts":          {code: http.StatusOK, request: proven},
		"failed: bad subject":                 {code: http.StatusOK, request: certv1.CertificateSigningRequest{Status: failed}},
		"clock_skew: behind":                  {code: http.StatusUnauthorized, ahead: time.Hour},
		"clock_skew: ahead of":                {code: http.StatusOK, ahead: -time.Hour},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Date", time.Now().Add(c.ahead).UTC().Format(http.TimeFormat))
			w.Header().Set("Content-Type", "application/json")
			if w.WriteHeader(c.code); c.code == http.StatusOK {
				_ = json.NewEncoder(w).Encode(c.request)
			}
		}))
		finding := inspect.Finding{Pending: &inspect.Pending{Request: "r"}, Agent: c.agent}
		if err := finding.Diagnose(t.Context(), &rest.Config{Host: server.URL}); err != nil {
			t.Fatal(err)
		}
		server.Close()
		cause, detail, _ := strings.Cut(want, ": ")
		if got := finding.Diagnoses[len(finding.Diagnoses)-1]; got.Cause != cause || !strings.Contains(got.Detail, detail) || got.Cure == "" {
			t.Errorf("got %+v, want %q", got, want)
		}
	}
}

func TestOnlyAPlainNameGoesIntoACommand(t *testing.T) {
	for name, want := range map[string]bool{"csr-7x2kq": true, "csr;id": false, "$(id)": false, "--filename=x": false} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			var request certv1.CertificateSigningRequest
			request.Name = name
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(request)
		}))
		finding := inspect.Finding{Pending: &inspect.Pending{Request: "r"}}
		if err := finding.Diagnose(t.Context(), &rest.Config{Host: server.URL}); err != nil {
			t.Fatal(err)
		}
		server.Close()
		if cure := finding.Diagnoses[0].Cure; strings.Contains(cure, name) != want {
			t.Errorf("the cure for %s is %q", name, cure)
		}
	}
}
