package approver_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
)

// askAsFleet registers Nodes, and files an honest request for each.
func (s *scene) askAsFleet(size int) (names []string) {
	for i := range size {
		node := fmt.Sprint("node-", i)
		s.SetAddresses(node, node)
		names = append(names, s.ask(node, node))
	}
	return names
}

func TestAVerdictCostsOneWriteAndNoRead(t *testing.T) {
	inScene(t, func(s *scene) {
		a := s.start()
		s.askAsFleet(100)
		if writes, all := s.count("update"), s.count(""); writes != 100 || all != 104 || a.Status().Approvals != 100 {
			t.Errorf("%d writes among %d calls for %d approvals, want 100 and a list and a watch of each kind", writes, all, a.Status().Approvals)
		}
	})
}

func TestTwoReplicasWriteEachVerdictOnce(t *testing.T) {
	inScene(t, func(s *scene) {
		first, second := s.start(), s.start()
		names := s.askAsFleet(50)
		pass(time.Hour)
		for _, name := range names {
			s.want(name, approved)
		}
		a, b := first.Status(), second.Status()
		if a.Approvals+b.Approvals != 50 || a.WriteFailures+b.WriteFailures > 0 || a.Pending+b.Pending > 0 || s.count("update") > 100 {
			t.Errorf("%d writes, with %+v and %+v", s.count("update"), a, b)
		}
		s.wantLog("WARN", 0)
	})
}

func TestDecidedRequestsAreLeftAlone(t *testing.T) {
	inScene(t, func(s *scene) {
		names := s.askAsFleet(3)
		s.must(errors.Join(s.Approve(names[0]), s.Deny(names[1], "no"), s.Fail(names[2], "no")))
		a := s.start()
		waiting := s.ask("late", "late")
		pass(0)
		s.must(s.Deny(waiting, "no"))
		pass(0)
		s.SetAddresses("late", "late")
		if writes := s.count("update"); writes != 0 || a.Status().Pending != 0 {
			t.Errorf("%d writes, with %+v", writes, a.Status())
		}
	})
}

func TestAFailedWriteIsTriedAgain(t *testing.T) {
	resource := certv1.Resource("certificatesigningrequests")
	// With the shortest waits, six tries take 20 s, and the rest are 15 s apart.
	const mostTries = 40
	for name, test := range map[string]struct {
		err       error
		maxWrites int
		isFailure bool
	}{
		"forbidden":    {forbidden(), mostTries, true},
		"server error": {apierrors.NewInternalError(errors.New("etcd")), mostTries, true},
		"silence":      {fake.ErrSilence, 15, true},
		"throttled":    {apierrors.NewTooManyRequests("busy", 120), 5, true},
		"conflict":     {apierrors.NewConflict(resource, "", errors.New("changed")), mostTries, false},
		"not found":    {apierrors.NewNotFound(resource, ""), mostTries, false},
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.fail("update", test.err)
				a := s.start()
				request := s.askAsFleet(1)[0]
				pass(9 * time.Minute)
				if writes := s.count("update"); writes < 2 || writes > test.maxWrites || a.Status().WriteFailures > 0 != test.isFailure {
					t.Errorf("%d writes, with %+v", writes, a.Status())
				}
				s.fail("", nil)
				pass(3 * time.Minute)
				s.want(request, approved)
			})
		})
	}
}

func TestALostReplyCausesNoSecondWrite(t *testing.T) {
	inScene(t, func(s *scene) {
		s.fail("update", fake.ErrLostReply)
		s.start()
		name := s.askAsFleet(1)[0]
		pass(time.Hour)
		s.want(name, approved)
		if writes := s.count("update"); writes != 1 {
			t.Errorf("%d writes, want 1", writes)
		}
	})
}

func TestARetryIsJudgedAfresh(t *testing.T) {
	inScene(t, func(s *scene) {
		s.fail("update", forbidden())
		s.start()
		name := s.askAsFleet(1)[0]
		s.wantLog("rbac.yaml", 1)
		s.must(s.DeleteNode("node-0"))
		s.fail("", nil)
		pass(time.Hour)
		s.want(name, pending)
	})
}

func TestAFailingAPIGetsFewWritesHoweverManyArePending(t *testing.T) {
	inScene(t, func(s *scene) {
		s.fail("update", forbidden())
		s.askAsFleet(400)
		a := s.start()
		pass(10 * time.Second)
		if writes := s.count("update"); writes > 200 {
			t.Errorf("%d writes in ten seconds", writes)
		}
		s.fail("", nil)
		pass(5 * time.Second)
		if status := a.Status(); status.Approvals != 400 {
			t.Errorf("%d of 400 approved after the recovery", status.Approvals)
		}
	})
}

// slowWrites takes a second to deliver a verdict.
type slowWrites struct{ approver.RequestClient }

func (c slowWrites) UpdateApproval(ctx context.Context, name string, request *certv1.CertificateSigningRequest,
	options metav1.UpdateOptions,
) (*certv1.CertificateSigningRequest, error) {
	time.Sleep(time.Second)
	return c.RequestClient.UpdateApproval(ctx, name, request, options)
}

func TestAVerdictNeverLandsOnAnotherRequestOfTheSameName(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Requests = slowWrites{s.CSRs()}
		s.SetAddresses("node-1", "node-1")
		s.start()
		honest, rogue := newDraft("node-1", "node-1"), newDraft("node-1", "kubernetes")
		honest.object.Name, rogue.object.Name = "same", "same"
		honest.file(s.Cluster)
		pass(time.Second / 2)
		s.must(s.Delete("same"))
		rogue.file(s.Cluster)
		pass(time.Minute)
		s.want("same", reserved)
	})
}

func TestARequestThatChangesDuringTheWriteIsDecidedAtOnce(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Requests = slowWrites{s.CSRs()}
		s.start()
		name := s.askAsFleet(1)[0]
		pass(time.Second / 2)
		object := s.Requests()[0]
		object.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: "Seen", Status: "True", Reason: "ByAudit"}}
		_, err := s.CSRs().UpdateApproval(s.t.Context(), name, object, metav1.UpdateOptions{})
		s.must(err)
		pass(3 * time.Second / 2)
		s.want(name, "Seen ByAudit, "+approved)
	})
}

func TestWithheldVerdictsAreReportedOnce(t *testing.T) {
	for name, dryRun := range map[string]bool{"dry run": true, "never deny": false} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.config.DryRun, s.config.NeverDeny = dryRun, !dryRun
				a := s.start()
				good, bad := s.askAsFleet(1)[0], s.ask("node-0", "kubernetes")
				pass(time.Minute)
				s.ExpireWatches()
				s.SetAddresses("node-0", "node-0", "10.0.0.1")
				pass(time.Minute)
				s.want(bad, pending)
				s.wantLog(`msg="would deny"`, 1)
				if dryRun {
					s.want(good, pending)
					s.wantLog(`msg="would approve"`, 1)
				} else {
					s.want(good, approved)
				}
				if status := a.Status(); status.Approvals != 1 || status.Denials["ReservedName"] != 1 {
					t.Errorf("the status is %+v", status)
				}
			})
		})
	}
}
