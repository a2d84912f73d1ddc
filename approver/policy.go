package approver

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/names"
)

// minLifetime is the API's floor for expirationSeconds.
const minLifetime = 10 * time.Minute

// A policy is what the operator allows. It never changes, and its methods are pure.
type policy struct {
	ranges      []netip.Prefix
	patterns    []pattern
	reserved    []names.Address
	maxLifetime time.Duration

	firstUse      bool
	plainKubelets *regexp.Regexp
}

func newPolicy(config Config) (*policy, error) {
	p := &policy{maxLifetime: cmp.Or(config.MaxLifetime, DefaultMaxLifetime)}
	if p.maxLifetime < minLifetime {
		return nil, fmt.Errorf("the longest lifetime is %v, but no request can ask for less than %v", p.maxLifetime, minLifetime)
	}
	if len(config.AllowCIDRs) == 0 {
		return nil, errors.New("an approver needs AllowCIDRs, because a node can list any IP in its own status")
	}
	for _, prefix := range config.AllowCIDRs {
		if !prefix.IsValid() {
			return nil, errors.New("AllowCIDRs holds an invalid prefix")
		}
		p.ranges = append(p.ranges, unmapPrefix(prefix))
	}
	for _, text := range config.AllowDNS {
		if err := pattern(text).check(); err != nil {
			return nil, fmt.Errorf("DNS pattern %#q: %w", text, err)
		}
		p.patterns = append(p.patterns, pattern(text))
	}
	if len(p.patterns) == 0 {
		p.patterns = []pattern{nodePlaceholder}
	}
	for _, text := range config.Reserved {
		address, err := names.ParseAddress(text)
		if err != nil {
			return nil, fmt.Errorf("reserved address %q: %w", text, err)
		}
		p.reserved = append(p.reserved, address)
	}
	if config.Hosts != nil {
		return p, p.allowHosts(*config.Hosts)
	}
	return p, nil
}

func (p *policy) allowHosts(hosts Hosts) (err error) {
	p.firstUse = hosts.FirstUse
	if hosts.PlainKubelets == "" {
		return nil
	}
	names := pattern(hosts.PlainKubelets)
	if err := names.check(); err != nil {
		return fmt.Errorf("the pattern for plain kubelets, %#q: %w", names, err)
	}
	p.plainKubelets, err = names.compile("")
	return err
}

// unmapPrefix spells a range of IPv4-mapped addresses as IPv4, as addresses are.
func unmapPrefix(prefix netip.Prefix) netip.Prefix {
	const mappingBits = 96
	prefix = prefix.Masked()
	if prefix.Addr().Is4In6() {
		return netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappingBits)
	}
	return prefix
}

func (p *policy) reservesAnIP() bool {
	return slices.ContainsFunc(p.reserved, func(a names.Address) bool { return a.IP.IsValid() })
}

// checkAllowed denies an address that the operator's lists do not give to node.
func (p *policy) checkAllowed(node string, addresses ...names.Address) *verdict {
	matches := matcher(p.patterns, node)
	for _, address := range addresses {
		inRange := func(prefix netip.Prefix) bool { return prefix.Contains(address.IP) }
		switch {
		case address.DNS == "kubernetes" || strings.HasPrefix(address.DNS+".", "kubernetes.default."):
			return denial(reservedName, address.DNS+" is a name of the API server, which no node may hold")
		case slices.Contains(p.reserved, address):
			return denial(reservedName, address.String()+" is reserved with --reserve, so no node may hold it")
		case address.IP.IsValid() && !slices.ContainsFunc(p.ranges, inRange):
			return denial(nameNotAllowed, address.String()+" is outside the allowed ranges; if the node owns it, add it with --allow-cidr")
		case address.DNS != "" && !matches(address.DNS):
			return denial(nameNotAllowed, address.DNS+" matches no allowed pattern; if the node owns it, add one with --allow-dns")
		}
	}
	return nil
}
