package approver_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"
)

// A zone maps a name to its IPs, separated by spaces, or to "slow".
type zone struct {
	mu      sync.Mutex
	records map[string]string
	delay   time.Duration
	lookups int
}

func (z *zone) set(name, record string) {
	z.mu.Lock()
	defer z.mu.Unlock()
	z.records[name] = record
}

func (z *zone) LookupNetIP(ctx context.Context, _, host string) (ips []netip.Addr, err error) {
	z.mu.Lock()
	record, found := z.records[host]
	z.lookups++
	z.mu.Unlock()
	time.Sleep(z.delay)
	switch {
	case !found:
		return nil, errors.New("no such host")
	case record == "slow":
		<-ctx.Done()
		return nil, ctx.Err()
	}
	for text := range strings.FieldsSeq(record) {
		ips = append(ips, netip.MustParseAddr(text))
	}
	return ips, nil
}

func TestANameWaitsUntilDNSAgrees(t *testing.T) {
	for record, reason := range map[string]string{
		"missing":           "DNSLookupFailed",
		"slow":              "DNSLookupFailed",
		"":                  "DNSLookupFailed",
		"10.0.0.9":          "DNSMismatch",
		"10.0.0.1 10.0.0.9": "DNSMismatch",
		"10.0.0.2":          "DNSMismatch",
		"10.0.255.1":        "DNSMismatch",
		"192.0.2.1":         "DNSMismatch",
	} {
		t.Run(record, func(t *testing.T) {
			inScene(t, func(s *scene) {
				dns := &zone{records: map[string]string{}}
				if record != "missing" {
					dns.set("node-1", record)
				}
				s.config.Resolver = dns
				s.SetAddresses("node-1", "node-1", "10.0.0.1", "fd00::1", "10.0.0.2", "10.0.255.1", "192.0.2.1")
				s.SetAddresses("node-2", "10.0.0.2")
				s.start()
				first, second := s.ask("node-1", "node-1"), s.ask("node-1", "Node-1.", "10.0.0.1")
				pass(10 * time.Minute)
				s.want(first, pending)
				s.wantLog("reason="+reason, 2)
				if dns.lookups > 70 {
					t.Errorf("%d lookups in ten minutes, want a back-off", dns.lookups)
				}
				dns.set("node-1", "::ffff:10.0.0.1 fd00::1")
				pass(time.Minute)
				s.want(first, approved)
				s.want(second, approved)
			})
		})
	}
}

func TestSlowLookupsHoldUpNoOtherNode(t *testing.T) {
	inScene(t, func(s *scene) {
		dns := &zone{records: map[string]string{"quick": "10.0.0.1"}}
		s.config.Resolver = dns
		s.SetAddresses("quick", "quick", "10.0.0.1")
		s.start()
		for i := range 340 {
			node := fmt.Sprint("slow-", min(i, 40))
			dns.set(node, "slow")
			s.SetAddresses(node, node)
			s.ask(node, node)
		}
		pass(0)
		s.want(s.ask("quick", "quick"), approved)
	})
}

func TestOnlyNamesThatPassEveryOtherRuleAreLookedUp(t *testing.T) {
	inScene(t, func(s *scene) {
		dns := new(zone)
		s.config.Resolver = dns
		s.SetAddresses("node-1", "10.0.0.1", "attacker.example.com")
		s.start()
		s.want(s.ask("node-1", "attacker.example.com"), notAllowed)
		s.want(s.ask("node-1", "node-1"), pending)
		s.want(s.ask("node-1", "10.0.0.1"), approved)
		if dns.lookups != 0 {
			t.Errorf("%d lookups, want none", dns.lookups)
		}
	})
}

func TestAChangeDuringALookupCounts(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Resolver = &zone{records: map[string]string{"node-1": "10.0.0.1"}, delay: 2 * time.Second}
		s.SetAddresses("node-1", "node-1", "10.0.0.1")
		s.start()
		withdrawn := s.ask("node-1", "node-1")
		pass(time.Second)
		name := s.ask("node-1", "node-1")
		s.must(s.Delete(withdrawn))
		pass(2 * time.Second)
		s.SetAddresses("node-2", "node-1")
		pass(time.Minute)
		s.want(name, pending)
		s.must(s.DeleteNode("node-2"))
		pass(time.Minute)
		s.want(name, approved)
	})
}
