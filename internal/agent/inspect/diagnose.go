package inspect

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/connpool"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/retry"
)

// A Diagnosis is a cause of trouble that the cluster shows, and its cure.
type Diagnosis struct {
	// Cause is awaiting_approval, denied, failed, not_signed, not_collected,
	// not_filed, missing_rbac, unauthorized, certificate_dropped, busy, unreachable or clock_skew.
	Cause  string `json:"cause"`
	Detail string `json:"detail"`
	Cure   string `json:"cure"`
}

const (
	diagnosisTimeout = 10 * time.Second
	// notableSkew is well above the rounding of a Date header and the time of a reply.
	notableSkew  = 30 * time.Second
	cleanerLimit = "one must collect the certificate within an hour of the approval, before the cluster deletes the request"
	anonymous    = "system:anonymous"
	clockCure    = "set this host's clock, and check its NTP service"
)

// Diagnose asks the cluster why f is not Valid. It costs one API request, or one list for a kubelet.
func (f *Finding) Diagnose(ctx context.Context, config *rest.Config) error {
	var ahead time.Duration
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return connpool.RoundTripFunc(func(request *http.Request) (*http.Response, error) {
			response, err := next.RoundTrip(request)
			if date, err := http.ParseTime(cmp.Or(response, new(http.Response)).Header.Get("Date")); err == nil {
				ahead = time.Until(date)
			}
			return response, err
		})
	})
	conn, err := kube.Connect(config)
	if err != nil {
		return err
	}
	requests := kube.CSRs().On(conn, "")
	ctx, cancel := context.WithTimeout(ctx, diagnosisTimeout)
	defer cancel()
	var request *certv1.CertificateSigningRequest
	switch {
	case f.kubeletUser != "":
		request, err = f.findKubeletRequest(ctx, requests)
		if request != nil {
			f.Pending = &Pending{request.Name, request.CreationTimestamp.Time}
			f.flag(Attention, noCertificateYet)
		}
	case f.Pending != nil:
		request, err = requests.Get(ctx, f.Pending.Request, metav1.GetOptions{})
	default:
		_, err = requests.List(ctx, metav1.ListOptions{Limit: 1})
	}
	switch {
	case apierrors.IsForbidden(err) && strings.Contains(err.Error(), anonymous) && (config.CertFile != "" || len(config.CertData) > 0),
		f.Agent != nil && f.Agent.Forbidden && strings.Contains(f.Agent.Summary, anonymous):
		f.Diagnoses = append(f.Diagnoses, Diagnosis{"certificate_dropped", "the client certificate does not reach the API server, which takes this host for " + anonymous,
			"a proxy or load balancer ends TLS on the way; have it pass TCP through, or name the API server itself in the kubeconfig"})
	case apierrors.IsNotFound(err):
		f.Diagnoses = append(f.Diagnoses, f.notFiled())
	case apierrors.IsUnauthorized(err) && f.Agent != nil && !f.agentRuns():
		f.Diagnoses = append(f.Diagnoses, Diagnosis{"unauthorized", "no agent runs, and the API server does not accept these credentials, which may have expired",
			"start the agent, which gets new ones from its bootstrap kubeconfig"})
	case err != nil:
		f.Diagnoses = append(f.Diagnoses, ofError(err))
	case request != nil:
		diagnosis := ofRequest(request)
		if !f.agentRuns() && f.kubeletUser == "" && (diagnosis.Cause == "awaiting_approval" || diagnosis.Cause == "not_collected") {
			diagnosis.Cure += "; no agent runs, and " + cleanerLimit
		}
		f.Diagnoses = append(f.Diagnoses, diagnosis)
	}
	if skew := ahead.Round(time.Second); skew > notableSkew {
		f.Diagnoses = append(f.Diagnoses, Diagnosis{"clock_skew", fmt.Sprintf("this host's clock is %v behind the API server's", skew), clockCure})
	} else if skew < -notableSkew {
		f.Diagnoses = append(f.Diagnoses, Diagnosis{"clock_skew", fmt.Sprintf("this host's clock is %v ahead of the API server's", -skew), clockCure})
	}
	return nil
}

func ofError(err error) Diagnosis {
	invalid, isInvalid := errors.AsType[x509.CertificateInvalidError](err)
	switch {
	case apierrors.IsForbidden(err):
		return Diagnosis{"missing_rbac", "these credentials may not read requests: " + err.Error(),
			"bind their user to the ClusterRole system:node-bootstrapper, or pass another --kubeconfig"}
	case apierrors.IsUnauthorized(err):
		return Diagnosis{"unauthorized", "the API server does not accept these credentials", "replace the token, or pass another --kubeconfig"}
	case retry.IsBusy(err):
		return Diagnosis{"busy", err.Error(), "wait: the agent tries again by itself"}
	case isInvalid && invalid.Reason == x509.Expired:
		return Diagnosis{"clock_skew", "the API server's certificate is not valid by this host's clock: " + invalid.Detail, clockCure}
	}
	return Diagnosis{"unreachable", err.Error(), "check the server and the CA in the kubeconfig, and the network"}
}

func (f *Finding) notFiled() Diagnosis {
	const detail = "the cluster does not have the request"
	switch {
	case f.Agent != nil && f.Agent.Forbidden:
		return Diagnosis{"missing_rbac", "the agent's credentials may not file or follow a request",
			"bind their user to the ClusterRole system:node-bootstrapper; for a bootstrap token, apply deploy/bootstrap"}
	case !f.agentRuns():
		return Diagnosis{"not_filed", detail, "start the agent, which files it again; once it is approved, " + cleanerLimit}
	}
	return Diagnosis{"not_filed", detail, "fix the error that the agent reports, and check that these credentials are for its cluster"}
}

func ofRequest(request *certv1.CertificateSigningRequest) Diagnosis {
	const thenRenew = "; then run certrotor renew, or wait for the next try"
	if denied := csrobject.Condition(request, certv1.CertificateDenied); denied != nil {
		return Diagnosis{"denied", fmt.Sprintf("the request was denied: %s: %s", denied.Reason, denied.Message), "fix what the approver names" + thenRenew}
	}
	if failed := csrobject.Condition(request, certv1.CertificateFailed); failed != nil {
		return Diagnosis{"failed", fmt.Sprintf("the signer refused the request: %s: %s", failed.Reason, failed.Message), "ask for what the signer allows" + thenRenew}
	}
	switch approved := csrobject.Condition(request, certv1.CertificateApproved) != nil; {
	case approved && len(request.Status.Certificate) > 0:
		return Diagnosis{"not_collected", "the certificate is issued, but not stored", "start the agent, or fix the error that it reports"}
	case approved && strings.HasPrefix(request.Spec.SignerName, "kubernetes.io/"):
		return Diagnosis{"not_signed", "the request is approved, but not signed",
			"check that kube-controller-manager runs with --cluster-signing-cert-file, and that this CA has not expired"}
	case approved:
		return Diagnosis{"not_signed", "the request is approved, but not signed", "check that a signer for " + request.Spec.SignerName + " runs"}
	}
	return awaitingApproval(request)
}

func awaitingApproval(request *certv1.CertificateSigningRequest) Diagnosis {
	d := Diagnosis{"awaiting_approval", "the request is awaiting approval", "kubectl certificate approve " + request.Name}
	// Whoever files a request chooses its name, and the cure is pasted into a shell.
	if len(validation.IsDNS1123Subdomain(request.Name)) > 0 {
		d.Cure = "the request has an unusual name; find out who filed it before you approve it"
	}
	_, proofErr := hostkey.Verify(request)
	// The condition Waiting is from certrotor approve.
	switch waiting := csrobject.Condition(request, "Waiting"); {
	case waiting != nil:
		d.Detail += fmt.Sprintf("; the approver says: %s: %s", waiting.Reason, waiting.Message)
		d.Cure = "fix what the approver names"
	case !errors.Is(proofErr, hostkey.ErrNoProof):
		d.Detail += "; check that certrotor approve --hosts runs"
		d.Cure = "certrotor hosts list shows the command that admits a host without a pin"
	case request.Spec.SignerName == certv1.KubeletServingSignerName:
		d.Detail += "; check that an approver runs, such as certrotor approve, and read its log"
	case request.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName:
		role := "nodeclient"
		if strings.HasPrefix(request.Spec.Username, "system:node:") {
			role = "selfnodeclient"
		}
		d.Detail += fmt.Sprintf("; kube-controller-manager gives it if %s has the ClusterRole "+
			"system:certificates.k8s.io:certificatesigningrequests:%s, as deploy/bootstrap arranges", request.Spec.Username, role)
	}
	return d
}
