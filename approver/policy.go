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

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

// minLifetime is the API's floor for expirationSeconds.
const minLifetime = 10 * time.Minute

// A policy is what the operator allows. It never changes, and its methods are pure.
type policy struct {
	ranges   []netip.Prefix
	patterns []pattern
	reserved []names.Address

	maxLifetime time.Duration
	// mayOmitLifetime matches the nodes whose CSRs need no expirationSeconds.
	mayOmitLifetime nodeNames

	firstUse, requireKeys bool
	plainKubelets         nodeNames
	listsSuccessors       bool

	// custom is nil for the built-in signers.
	custom *customPolicy
}

func newPolicy(config Config) (p *policy, err error) {
	p = &policy{maxLifetime: cmp.Or(config.MaxLifetime, DefaultMaxLifetime)}
	if p.maxLifetime < minLifetime && config.issuer() == nil {
		return nil, fmt.Errorf("the longest lifetime is %v, but no request can ask for less than %v", p.maxLifetime, minLifetime)
	}
	if config.Custom != nil {
		if p.custom, err = newCustomPolicy(config); err != nil {
			return nil, err
		}
	} else if len(config.AllowCIDRs) == 0 {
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
	if config.MaxLifetime != 0 && config.NeverDeny && config.MaxLifetimeExempt == "" && config.issuer() == nil {
		return nil, errors.New("an agent learns the longest lifetime from a denial, so under --never-deny it would wait for ever; " +
			"drop one of the two, or name the nodes that give no lifetime in --max-lifetime-exempt")
	}
	if config.MaxLifetime == 0 {
		config.MaxLifetimeExempt = ".*"
	}
	if p.mayOmitLifetime, err = compileNodeNames(config.MaxLifetimeExempt); err != nil {
		return nil, fmt.Errorf("the pattern for nodes that are exempt from the longest lifetime, %w", err)
	}
	if h := config.Hosts; h != nil {
		p.firstUse, p.requireKeys, p.listsSuccessors = h.FirstUse, h.RequireKeys, h.Roles != nil
		if p.plainKubelets, err = compileNodeNames(h.PlainKubelets); err != nil {
			return nil, fmt.Errorf("the pattern for plain kubelets, %w", err)
		}
	}
	return p, nil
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
		case isLocalhost(address.DNS):
			return denial(reservedName, address.DNS+" is a name of every host, which no node may hold; give the node a name of its own")
		case p.isClusterName(node, address.DNS):
			return denial(reservedName, address.DNS+" can name a Service or a pod, which no node may hold")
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

func isLocalhost(name string) bool {
	return name == "localhost" || name == "localhost.localdomain" || strings.HasSuffix(name, ".localhost")
}

// isClusterName reports whether pods resolve name through the cluster's DNS. The cluster's domain is
// not known, so SERVICE.NAMESPACE.svc under another domain counts unless a pattern with "svc" in it matches.
func (p *policy) isClusterName(node, name string) bool {
	labels := strings.Split(strings.TrimSuffix(name, ".cluster.local"), ".")
	switch last := labels[len(labels)-1]; {
	case len(labels) < 2:
		return false
	case last == "svc" || last == "pod" || last == "default" || strings.HasPrefix(last, "kube-"):
		return true
	case !slices.Contains(labels[2:], "svc"):
		return false
	}
	deliberate := slices.DeleteFunc(slices.Clone(p.patterns), func(p pattern) bool { return !strings.Contains(string(p), "svc") })
	return !matcher(deliberate, node)(name)
}

const nodePlaceholder = "{node}"

// A pattern is a regular expression for a whole DNS name, with placeholders for a node's name.
type pattern string

func (p pattern) with(expression string) string {
	return strings.ReplaceAll(string(p), nodePlaceholder, expression)
}

func (p pattern) compile(node string) (*regexp.Regexp, error) {
	return regexp.Compile(`(?i)\A(?:` + p.with("(?:"+regexp.QuoteMeta(node)+")") + `)\z`)
}

func (p pattern) check() error {
	if strings.TrimSpace(string(p)) == "" {
		return errors.New("it is empty")
	}
	// Compiling without the anchors refuses a pattern such as `a)|(b`, which would slip out of them.
	plain, err := regexp.Compile(string(p))
	if err != nil {
		return err
	}
	// A placeholder stands on its own exactly if a group in its place counts as one.
	grouped, err := regexp.Compile(p.with("(x)"))
	if err != nil || grouped.NumSubexp() != plain.NumSubexp()+strings.Count(string(p), nodePlaceholder) {
		return errors.New(`{node} cannot stand after a backslash, inside [...] or inside \Q...\E`)
	}
	_, err = p.compile("node")
	return err
}

// matcher returns a test for the DNS names of one node. It compiles on first use.
func matcher(patterns []pattern, node string) func(name string) bool {
	var compiled []*regexp.Regexp
	return func(name string) bool {
		if compiled == nil {
			for _, p := range patterns {
				// Only a name that no Node can have, such as invalid UTF-8, fails to compile.
				if expression, err := p.compile(node); err == nil {
					compiled = append(compiled, expression)
				}
			}
		}
		return slices.ContainsFunc(compiled, func(expression *regexp.Regexp) bool { return expression.MatchString(name) })
	}
}

// nodeNames matches the whole names of nodes. The zero value matches none.
type nodeNames struct{ expression *regexp.Regexp }

func compileNodeNames(text string) (nodeNames, error) {
	if text == "" {
		return nodeNames{}, nil
	}
	if err := pattern(text).check(); err != nil {
		return nodeNames{}, fmt.Errorf("%#q: %w", text, err)
	}
	expression, err := pattern(text).compile("")
	return nodeNames{expression}, err
}

func (n nodeNames) has(node string) bool {
	return n.expression != nil && n.expression.MatchString(node)
}

// An answer is what DNS says about one name.
type answer struct {
	name string
	ips  []netip.Addr
	err  error
}

// judge gives the verdict on a CSR, for one state of the cluster and of DNS.
func (p *policy) judge(c parsedCSR, cluster *inventory, answers []answer) *verdict {
	switch {
	case c.fault != nil:
		return c.fault
	case p.custom != nil:
		return judgeCustom(c, cluster)
	case c.host != nil:
		return p.judgeClient(c.node, c.host, cluster)
	case cluster.revoked.Blocks(c.node):
		return revokedVerdict(c.node)
	}
	return cmp.Or(
		checkOwnership(cluster, c.node, c.addresses...),
		p.checkAnswers(cluster, c.node, answers),
		approval(nodeOwnsNames, "every name is allowed, and listed by Node "+quote(c.node)+" alone"),
	)
}

func checkOwnership(cluster *inventory, node string, addresses ...names.Address) *verdict {
	for _, address := range addresses {
		if slices.Contains(cluster.serviceIPs, address.IP) {
			return denial(reservedName, address.String()+" is the API server's Service IP, which no node may hold")
		}
	}
	if !cluster.has(node) {
		return waiting(nodeNotFound, node, "there is no Node "+quote(node)+"; register it, or correct the node's name")
	}
	for _, address := range addresses {
		if fault := checkNotAPIServer(cluster, node, address); fault != nil {
			return fault
		}
		if !slices.Contains(cluster.nodesByAddress[address], node) {
			return waiting(nameNotInStatus, address.String(),
				fmt.Sprintf("Node %s does not list %s; if that lasts, check what writes its status.addresses", quote(node), address))
		}
		for _, other := range cluster.nodesByAddress[address] {
			if other != node {
				return waiting(nameInUse, address.String(),
					fmt.Sprintf("Node %s lists %s too; delete that Node if it is gone, or correct its status", quote(other), address))
			}
		}
	}
	return nil
}

// checkAnswers holds each IP of a name to the rules for an IP in a request. It
// never denies, because a record can lag as a status can.
func (p *policy) checkAnswers(cluster *inventory, node string, answers []answer) *verdict {
	for _, a := range answers {
		switch {
		case a.err != nil:
			return waiting(lookupFailed, a.name, "cannot resolve "+a.name+": "+quote(a.err.Error())+"; check its record and the approver's resolver")
		case len(a.ips) == 0:
			return waiting(lookupFailed, a.name, a.name+" has no address in DNS; add a record for it")
		}
		for _, ip := range a.ips {
			address := names.Address{IP: ip.Unmap().WithZone("")}
			if fault := cmp.Or(p.checkAllowed(node, address), checkOwnership(cluster, node, address)); fault != nil {
				return waiting(lookupMismatch, a.name, fmt.Sprintf("%s resolves to %s, but %s", a.name, address, fault.message))
			}
		}
	}
	return nil
}

type action int

const (
	approve action = iota + 1
	deny
	wait
	// pinKey pins the request's host key, after which it is judged again.
	pinKey
)

// A reason is one of a fixed set of words, for conditions, logs and metric labels.
type reason string

const (
	nodeOwnsNames reason = "NodeOwnsNames"
	namesAllowed  reason = "NamesAllowed"
	hostKeyPinned reason = "HostKeyPinned"
	plainKubelet  reason = "PlainKubelet"
	selfRenewal   reason = "SelfRenewal"
	firstUse      reason = "FirstUse"

	wrongRequester   reason = "WrongRequester"
	malformedRequest reason = "MalformedRequest"
	weakKey          reason = "WeakKey"
	badSignature     reason = "BadSignature"
	wrongSubject     reason = "WrongSubject"
	wrongUsages      reason = "WrongUsages"
	wrongLifetime    reason = csrobject.WrongLifetime
	wrongExtension   reason = "WrongExtension"
	invalidName      reason = "InvalidName"
	nameNotAllowed   reason = "NameNotAllowed"
	tooManyRequests  reason = "TooManyRequests"
	badProof         reason = "BadProof"
	staleProof       reason = hostkey.StaleProof
	wrongCluster     reason = hostkey.WrongCluster

	nodeNotFound    reason = "NodeNotFound"
	nameNotInStatus reason = "NameNotInStatus"
	nameInUse       reason = "NameInUse"
	lookupFailed    reason = "DNSLookupFailed"
	lookupMismatch  reason = "DNSMismatch"
	hostNotPinned   reason = "HostNotPinned"
	hostKeyMismatch reason = "HostKeyMismatch"
	hostKeyInUse    reason = "HostKeyInUse"
	nodeExists      reason = "NodeExists"
	pinUnreadable   reason = "PinUnreadable"

	// These deny or wait, as the case may be.
	reservedName reason = "ReservedName"
	proofMissing reason = "ProofMissing"
	hostRevoked  reason = "HostRevoked"
)

// reasonsFor lists what an action can come with, so that each has a count from the start.
func reasonsFor(a action, withHosts bool) []reason {
	serving := map[action][]reason{
		deny: {
			wrongRequester, malformedRequest, weakKey, badSignature, wrongSubject, wrongUsages,
			wrongLifetime, wrongExtension, invalidName, reservedName, nameNotAllowed, tooManyRequests,
		},
		wait: {nodeNotFound, reservedName, nameNotInStatus, nameInUse, lookupFailed, lookupMismatch},
	}
	hosts := map[action][]reason{
		approve: {hostKeyPinned, plainKubelet, selfRenewal},
		deny:    {badProof, staleProof, wrongCluster, proofMissing, hostRevoked},
		wait:    {hostNotPinned, hostKeyMismatch, hostKeyInUse, nodeExists, pinUnreadable, proofMissing, hostRevoked},
	}
	if withHosts {
		return append(serving[a], hosts[a]...)
	}
	return serving[a]
}

// A verdict's message is one short line of printable ASCII. A check that finds
// nothing wrong returns a nil *verdict.
type verdict struct {
	action action
	cause
	message string
}

// A cause tells a new verdict from a repeated one, whose message may differ in detail.
type cause struct {
	reason reason
	// name is what a waiting request waits for.
	name string
}

// text is the message of a condition.
func (v *verdict) text() string { return "certrotor: " + v.message }

func approval(why reason, message string) *verdict {
	return &verdict{approve, cause{reason: why}, message}
}

func denial(why reason, message string) *verdict { return &verdict{deny, cause{reason: why}, message} }

func waiting(why reason, name, message string) *verdict {
	return &verdict{wait, cause{why, name}, message}
}

// quote makes text from a requester fit for a message, which kubectl prints as it is.
func quote(text string) string {
	const limit = 253
	if len(text) > limit {
		return fmt.Sprintf("%+q...", text[:limit])
	}
	return fmt.Sprintf("%+q", text)
}
