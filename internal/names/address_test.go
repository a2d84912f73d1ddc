package names_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/names"
)

func spellings() map[string]string {
	longest := strings.Repeat(strings.Repeat("a", 63)+".", 3) + strings.Repeat("a", 61)
	return map[string]string{
		"10.0.0.1": "10.0.0.1", " 10.0.0.1\n": "10.0.0.1", "10.0.0.1.": "10.0.0.1",
		"::ffff:10.0.0.1": "10.0.0.1", "::FFFF:a00:1": "10.0.0.1", "FD00:0:0::0001": "fd00::1", "::1": "::1",
		"node-1": "node-1", "Node-1.Example.COM.": "node-1.example.com", "a_b.test": "a_b.test",
		"100234": "100234", "Rack1.42.": "rack1.42", "10.0.0": "10.0.0", strings.Repeat("a", 64): strings.Repeat("a", 64),
		"1.example.com": "1.example.com", "xn--bcher-kva.test": "xn--bcher-kva.test", longest + ".": longest,
	}
}

func nonAddresses() []string {
	return []string{
		"", " ", ".", "0.0.0.0", "::", "::ffff:0.0.0.0", "224.0.0.1", "::ffff:224.0.0.1", "ff02::1", "fe80::1%eth0",
		"010.0.0.1", "10.0.0.256", "10.0.0.1:443", "10.0.0.0/8", "[::1]",
		"*", "*.example.com", "a..b", ".a", "-a", "a-", "a b", "a\x00b", "a\nb", "bücher.test", "\u212aubernetes",
		strings.Repeat("a.", 126) + "aa",
	}
}

func TestParseAddressGivesOneSpelling(t *testing.T) {
	for text, want := range spellings() {
		if got, err := names.ParseAddress(text); err != nil || got.String() != want {
			t.Errorf("ParseAddress(%q) = %v, %v; want %s", text, got, err, want)
		}
	}
}

func TestParseAddressRefusesWhatNamesNoHost(t *testing.T) {
	for _, text := range nonAddresses() {
		if got, err := names.ParseAddress(text); err == nil {
			t.Errorf("ParseAddress(%q) = %v, want an error", text, got)
		}
	}
}

func TestHostNameRefusesIPsAndPadding(t *testing.T) {
	for _, text := range []string{"10.0.0.1", "10.0.0.1.", "::1", " node-1", "node-1\n", "node-1.."} {
		if got, err := names.HostName(text); err == nil {
			t.Errorf("HostName(%q) = %q, want an error", text, got)
		}
	}
}

func FuzzParseAddress(f *testing.F) {
	for text := range spellings() {
		f.Add(text)
	}
	for _, text := range nonAddresses() {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		address, err := names.ParseAddress(text)
		if err != nil {
			return
		}
		spelling := address.String()
		if _, err := netip.ParseAddr(spelling); address.IP.IsValid() == (address.DNS != "") || address.IP.IsValid() != (err == nil) {
			t.Errorf("%q is not clearly an IP or a DNS name: %#v", text, address)
		}
		if address.IP.Is4In6() || strings.Trim(spelling, "abcdefghijklmnopqrstuvwxyz0123456789-_.:") != "" {
			t.Errorf("%q is spelled %q", text, spelling)
		}
		for _, variant := range []string{spelling, strings.ToUpper(spelling), spelling + "."} {
			if again, err := names.ParseAddress(variant); err != nil || again != address {
				t.Errorf("%q is %v, but %q is %v, %v", text, address, variant, again, err)
			}
		}
	})
}
