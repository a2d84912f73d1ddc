package node_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/node"
)

// setStatus takes entries such as "InternalIP=10.0.0.1".
func (h *host) setStatus(entries ...string) {
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}
	for _, entry := range entries {
		kind, address, _ := strings.Cut(entry, "=")
		object.Status.Addresses = append(object.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeAddressType(kind), Address: address})
	}
	h.cluster.SetNode(object)
	synctest.Wait()
}

func TestAddressesBecomeNames(t *testing.T) {
	all := []string{"Hostname=a", "InternalIP=10.0.0.1", "ExternalIP=192.0.2.1", "InternalDNS=a.test", "InternalIP=fd00::1"}
	for name, c := range map[string]struct {
		filter   node.Addresses
		status   []string
		want     string
		warnings int
	}{
		"all":               {status: all, want: "DNS:a, DNS:a.test, IP:10.0.0.1, IP:192.0.2.1, IP:fd00::1"},
		"IPv6 alone":        {status: []string{"InternalIP=fd00::1"}, want: "IP:fd00::1"},
		"an IP as the name": {status: []string{"Hostname=10.0.0.1"}, want: "IP:10.0.0.1"},
		"by type":           {filter: node.Addresses{Types: []corev1.NodeAddressType{"internalip"}}, status: all, want: "IP:10.0.0.1, IP:fd00::1"},
		"by CIDR": {
			filter: node.Addresses{CIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}}, status: all, want: "DNS:a, DNS:a.test, IP:10.0.0.1",
		},
		"extra":       {filter: node.Addresses{Extra: []string{"LB.test", "::1"}}, status: all[:1], want: "DNS:a, DNS:lb.test, IP:::1"},
		"extra alone": {filter: node.Addresses{Extra: []string{"lb.test"}}, want: "DNS:lb.test"},
		"unusable": {want: "DNS:a", warnings: 7, status: []string{
			"Hostname=a", "InternalIP=fe80::1%eth0", "Hostname=fe80::2%eth0", "InternalIP=word", "Hostname=10.0.0.256",
			"InternalDNS=*.test", "Hostname=a\nb", "Future=b.test", "InternalIP=",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(h *host) {
				h.config.Addresses = c.filter
				h.setStatus(c.status...)
				h.boot()
				h.setStatus(c.status...)
				h.wantServing(c.want)
				if got := h.log.Count("leaving an address out"); got != c.warnings {
					h.Errorf("%d warnings, want %d", got, c.warnings)
				}
			})
		})
	}
}

func TestSpellingIsNoChange(t *testing.T) {
	onHost(t, func(h *host) {
		h.setStatus("Hostname=a.test", "InternalIP=fd00::1", "InternalIP=10.0.0.1")
		h.boot()
		h.setStatus("ExternalIP=::ffff:10.0.0.1", "InternalIP=FD00:0:0::0001", "InternalDNS=A.Test.", "Hostname=a.test", "Hostname=")
		h.boot()
		h.wantRequests(1, 1)
	})
}

func TestRemovedAddressLeavesAlsoWhileDown(t *testing.T) {
	onHost(t, func(h *host) {
		h.setAddresses("a", "b", "c")
		h.boot()
		h.setAddresses("a", "b")
		h.wantServing("DNS:a, DNS:b")
		h.stop()
		h.setAddresses("a")
		h.boot()
		h.wantServing("DNS:a")
	})
}

func TestEmptyListKeepsTheCertificate(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Addresses.Extra = []string{"lb"}
		h.boot()
		h.setAddresses()
		h.check(h.cluster.DeleteNode(nodeName))
		h.boot()
		h.wantServing("DNS:lb, DNS:localhost")
		h.setAddresses("localhost")
		h.wantRequests(1, 1)
	})
}

func TestFlappingSettlesWithinAMinute(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		for i := range 300 {
			h.setAddresses(fmt.Sprint("host-", i))
			h.pass(time.Second)
		}
		h.pass(time.Minute)
		h.wantServing("DNS:host-299")
		if got := len(h.cluster.Requests()); got > 2+10+6 {
			h.Errorf("%d requests in six minutes", got)
		}
	})
}
