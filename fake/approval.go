package fake

import (
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

// A Verdict is what [Config.Decide] makes of a request.
type Verdict int

// The verdicts.
const (
	Pending Verdict = iota
	Approved
	Denied
)

// ApproveAll is a [Config.Decide] that approves every request.
func ApproveAll(*certv1.CertificateSigningRequest) Verdict { return Approved }

// DenyAll is a [Config.Decide] that denies every request.
func DenyAll(*certv1.CertificateSigningRequest) Verdict { return Denied }

// Requests returns the requests that exist, in order of name.
func (c *Cluster) Requests() []*certv1.CertificateSigningRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requests.all()
}

// Approve approves a request, which is then signed. To approve it again changes nothing.
func (c *Cluster) Approve(name string) error { return c.decide(name, certv1.CertificateApproved, "") }

// Deny denies a request with this message.
func (c *Cluster) Deny(name, message string) error {
	return c.decide(name, certv1.CertificateDenied, message)
}

// Fail marks a request as failed, as a signer does that will not sign it.
func (c *Cluster) Fail(name, message string) error {
	return c.decide(name, certv1.CertificateFailed, message)
}

// Delete removes a request, as an operator or the cluster's cleaner does.
func (c *Cluster) Delete(name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requests.delete(name)
}

func (c *Cluster) decide(name string, kind certv1.RequestConditionType, message string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	request, err := c.requests.get(name)
	if err != nil || csrobject.Condition(request, kind) != nil {
		return err
	}
	return c.addCondition(request, kind, "Fake"+string(kind), message)
}

// The methods below need the lock.

func (c *Cluster) review(request *certv1.CertificateSigningRequest) {
	decide := c.config.Decide
	if decide == nil {
		return
	}
	apply := func() {
		if now, ok := c.requests.objects[request.Name]; !ok || now.ResourceVersion != request.ResourceVersion {
			return // Someone else was quicker.
		}
		switch decide(request.DeepCopy()) {
		case Approved:
			_ = c.addCondition(request, certv1.CertificateApproved, "FakeApproved", "")
		case Denied:
			_ = c.addCondition(request, certv1.CertificateDenied, "FakeDenied", "denied by the cluster's policy")
		case Pending:
		}
	}
	if c.config.Delay <= 0 {
		apply()
		return
	}
	time.AfterFunc(c.config.Delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		apply()
	})
}

func (c *Cluster) addCondition(request *certv1.CertificateSigningRequest, kind certv1.RequestConditionType, reason, message string) error {
	return c.setConditions(request, append(request.DeepCopy().Status.Conditions, certv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastUpdateTime: metav1.NewTime(c.now()),
	}))
}

func (c *Cluster) setConditions(request *certv1.CertificateSigningRequest, conditions []certv1.CertificateSigningRequestCondition) error {
	request.Status.Conditions = conditions
	if err := validateConditions(c.requests.objects[request.Name], request); err != nil {
		return err
	}
	c.requests.put(request)
	c.sign(request.DeepCopy())
	return nil
}
