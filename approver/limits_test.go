package approver_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestOneNodesBacklogHoldsUpNoOtherNode(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Requests = slowWrites{s.CSRs()}
		s.SetAddresses("greedy", "greedy")
		s.SetAddresses("modest", "modest")
		s.start()
		for range 200 {
			s.ask("greedy", "greedy")
		}
		pass(0)
		name := s.ask("modest", "modest")
		pass(2 * time.Second)
		s.want(name, approved)
		pass(time.Minute)
	})
}

func TestAPinnedHostGetsAheadOfOthersWithTheSharedCredential(t *testing.T) {
	inScene(t, func(plain *scene) {
		s, key := plain.withHosts(), testpki.NewKey()
		s.config.Requests = slowWrites{s.CSRs()}
		s.pin("node-1", key)
		s.start()
		for range 200 {
			s.enrol("node-1", nil)
		}
		pass(0)
		name := s.enrol("node-1", key)
		pass(2 * time.Second)
		s.want(name, admitted)
		pass(time.Minute)
	})
}

func TestFlappingAddressesDoNotMultiplyTheWork(t *testing.T) {
	const requests = 200
	inScene(t, func(s *scene) {
		a := s.start()
		for range requests {
			s.ask("flapping", "10.0.0.1", "10.0.0.2")
		}
		for i := range 500 {
			s.SetAddresses("flapping", fmt.Sprint("10.0.0.", 1+i%2))
			pass(2 * time.Millisecond)
		}
		if waits := a.Status().Waits["NameNotInStatus"]; waits > 5*requests {
			t.Errorf("%d verdicts in a second", waits)
		}
		pass(time.Minute)
		if writes := s.count("update"); writes != 0 {
			t.Errorf("%d writes for requests that wait", writes)
		}
		s.SetAddresses("flapping", "10.0.0.1", "10.0.0.2")
		pass(time.Second)
		if got := a.Status().Approvals; got != requests {
			t.Errorf("%d approvals once the addresses settle", got)
		}
	})
}

func TestAWaitIsWrittenOnItsRequestAtMostThreeTimes(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		name := s.ask("node-1", "10.0.0.1", "10.0.0.2")
		pass(9 * time.Second)
		if s.count("update") != 0 {
			t.Error("a short wait cost a write")
		}
		s.wantOutcome(name, "Waiting NodeNotFound")
		for i := range 10 {
			s.SetAddresses("node-1", fmt.Sprint("10.0.0.", 1+i%2))
			pass(time.Minute)
		}
		if writes := s.count("update"); writes != 3 {
			t.Errorf("%d writes", writes)
		}
		s.SetAddresses("node-1", "10.0.0.1", "10.0.0.2")
		s.wantOutcome(name, approved)
	})
}

func padded(node string, size int) *draft {
	d := newDraft(node, node)
	d.object.Annotations = map[string]string{"padding": strings.Repeat("x", size)}
	return d
}

func TestALargeRequestIsReadAgainAndLosesNothing(t *testing.T) {
	inScene(t, func(s *scene) {
		s.SetAddresses("node-1", "node-1")
		s.start()
		s.want(padded("node-1", 100<<10).file(s.Cluster), approved)
		if kept, lists := len(s.Requests()[0].Annotations["padding"]), s.count("list requests"); kept != 100<<10 || lists != 2 {
			t.Errorf("%d bytes are left after %d lists", kept, lists)
		}
	})
}

func TestOneUsersWaitingRequestsHaveAQuota(t *testing.T) {
	const requests = 2200
	inScene(t, func(s *scene) {
		a := s.start()
		template := padded("greedy", 7<<10)
		template.file(s.Cluster)
		for range requests - 1 {
			testpki.Must(s.CSRsAs(template.user, template.groups...).Create(t.Context(), &template.object, metav1.CreateOptions{}))
			pass(0)
		}
		other := s.ask("modest", "modest")
		s.want(other, pending)
		status := a.Status()
		if denied := int(status.Denials["TooManyRequests"]); denied == 0 || denied > 300 || status.Pending != requests+1-denied {
			t.Errorf("%d are denied and %d pending", denied, status.Pending)
		}
	})
}

func TestARequestWithAnEndlessNameIsIgnored(t *testing.T) {
	inScene(t, func(s *scene) {
		a, d := s.start(), newDraft("node-1", "node-1")
		d.object.Name = strings.Repeat("x", 1025)
		s.want(d.file(s.Cluster), pending)
		if got := a.Status().Pending; got != 0 {
			t.Errorf("%d requests are kept", got)
		}
	})
}

func TestNamesThatKubernetesTakesAreApproved(t *testing.T) {
	for _, node := range []string{"100234", "rack1.42", "0", "a.b-c.1"} {
		inScene(t, func(s *scene) {
			s.SetAddresses(node, node)
			s.start()
			s.want(s.ask(node, node), approved)
		})
	}
}
