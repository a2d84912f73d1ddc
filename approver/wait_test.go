package approver_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/approver"
)

func TestARequestThatOutrunsItsNodeWaitsForIt(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		name := s.ask("node-1", "node-1", "10.0.0.1")
		s.wantLog("reason=NodeNotFound", 1)
		s.SetAddresses("node-1")
		s.wantLog("does not list node-1", 1)
		s.SetAddresses("node-1", "node-1", "not a name")
		s.wantLog("does not list 10.0.0.1", 1)
		pass(23 * time.Hour)
		s.want(name, pending)
		s.SetAddresses("node-1", "node-1", "10.0.0.1")
		s.want(name, approved)
	})
}

func TestANameWaitsUntilEveryOtherNodeLetsItGo(t *testing.T) {
	for asked, listed := range map[string]string{"10.0.0.1": "::ffff:10.0.0.1", "fd00::1": "FD00::0:1", "node-1": "NODE-1."} {
		t.Run(asked, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.SetAddresses("old", listed, asked)
				s.SetAddresses("older", listed)
				s.SetAddresses("node-1", asked, asked)
				s.start()
				name := s.ask("node-1", asked)
				s.wantLog("reason=NameInUse", 1)
				s.SetAddresses("old", listed)
				s.must(s.DeleteNode("older"))
				s.want(name, pending)
				s.SetAddresses("old", "10.0.0.2")
				s.want(name, approved)
			})
		})
	}
}

func TestADeletedNodeOwnsNothing(t *testing.T) {
	inScene(t, func(s *scene) {
		s.SetAddresses("old", "10.0.0.1")
		s.SetAddresses("new", "10.0.0.1")
		s.start()
		old, heir := s.ask("old", "10.0.0.1"), s.ask("new", "10.0.0.1")
		synctest.Wait()
		s.must(s.DeleteNode("old"))
		s.want(old, pending)
		s.want(heir, approved)
		s.wantLog("reason=NodeNotFound", 1)
	})
}

func TestHeartbeatsAndRelistsRepeatNothing(t *testing.T) {
	inScene(t, func(s *scene) {
		s.SetAddresses("node-1", "node-1")
		a := s.start()
		s.ask("node-1", "10.0.0.1")
		for range 5 {
			pass(time.Minute)
			s.SetAddresses("node-1", "node-1")
			s.ExpireWatches()
		}
		s.wantLog("msg=waiting", 1)
		if waits, writes := a.Status().Waits["NameNotInStatus"], s.count("update"); waits != 1 || writes != 1 {
			t.Errorf("%d waits and %d writes, want one of each", waits, writes)
		}
	})
}

func TestNothingIsJudgedWhileNodesCannotBeWatched(t *testing.T) {
	inScene(t, func(s *scene) {
		for _, node := range []string{"gone", "robbed", "heir"} {
			s.SetAddresses(node, node)
		}
		s.SetAddresses("ghost", "heir")
		a := s.start()
		s.fail("", errors.New("connection refused"))
		s.CloseWatches()
		pass(time.Minute)
		s.fail("list nodes", errors.New("connection refused"))
		s.must(s.DeleteNode("gone"))
		s.must(s.DeleteNode("ghost"))
		s.SetAddresses("thief", "robbed")
		gone, robbed, heir := s.ask("gone", "gone"), s.ask("robbed", "robbed"), s.ask("heir", "heir")
		pass(time.Minute)
		if status := a.Status(); status.Err == nil || status.Pending != 3 || s.count("update") != 0 {
			t.Errorf("during the outage: %+v, with %d writes", status, s.count("update"))
		}
		s.fail("", nil)
		pass(time.Minute)
		s.want(gone, pending)
		s.want(robbed, pending)
		s.want(heir, approved)
	})
}

// slowPages lists one Node a page, and takes a second for each page after the first.
type slowPages struct{ approver.NodeClient }

func (c slowPages) List(ctx context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	list, err := c.NodeClient.List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	if options.Continue != "" {
		time.Sleep(time.Second)
	}
	list.Items = slices.DeleteFunc(list.Items, func(node corev1.Node) bool { return node.Name <= options.Continue })
	if len(list.Items) > 1 {
		list.Items, list.Continue = list.Items[:1], list.Items[0].Name
	}
	return list, nil
}

func TestNothingIsJudgedOnHalfAListOfNodes(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Nodes = slowPages{s.Nodes()}
		s.SetAddresses("a-rogue", "10.0.0.1", "10.0.0.2")
		s.SetAddresses("z-owner", "10.0.0.1")
		stolen, own := s.ask("a-rogue", "10.0.0.1"), s.ask("a-rogue", "10.0.0.2")
		s.start()
		s.want(own, pending)
		pass(2 * time.Second)
		s.want(stolen, pending)
		s.want(own, approved)
	})
}

func TestRandomHistoriesApproveExactlyWhatOneNodeListsAlone(t *testing.T) {
	for seed := range uint64(10) {
		inScene(t, func(s *scene) {
			random := rand.New(rand.NewPCG(seed, 0))
			type claim struct{ node, ip string }
			listed, claims, earned := map[string][]string{}, map[string]claim{}, map[string]bool{}
			someIP := func() string { return fmt.Sprint("10.0.0.", 1+random.IntN(6)) }
			s.start()
			for range 60 {
				node := fmt.Sprint("node-", random.IntN(4))
				switch random.IntN(4) {
				case 0:
					ip := someIP()
					claims[s.ask(node, ip)] = claim{node, ip}
				case 1:
					if listed[node] != nil {
						s.must(s.DeleteNode(node))
						delete(listed, node)
					}
				default:
					listed[node] = []string{someIP(), someIP()}
					s.SetAddresses(node, listed[node]...)
				}
				if random.IntN(10) == 0 {
					s.ExpireWatches()
				}
				pass(time.Minute)
				for name, c := range claims {
					alone := slices.Contains(listed[c.node], c.ip)
					for other, ips := range listed {
						alone = alone && (other == c.node || !slices.Contains(ips, c.ip))
					}
					earned[name] = earned[name] || alone
					if got := len(s.conditions(name)) == 1; got != earned[name] {
						s.t.Fatalf("seed %d: approved is %t for %v, with Nodes %v", seed, got, c, listed)
					}
				}
			}
		})
	}
}
