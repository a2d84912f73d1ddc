package inspect

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

// maxFiles is the most that one path may have below it.
const maxFiles = 20000

const byUs = "certrotor"

// StoresAt returns the certificates in an agent's folder, the one that a current file belongs to, or none for any other path.
func StoresAt(path string) (all []store.Config, err error) {
	if files, ok := store.Named(path); ok {
		all = []store.Config{files}
	} else if info, statErr := os.Stat(path); statErr != nil {
		return nil, fmt.Errorf("%w; name the agent's --cert-dir", statErr)
	} else if info.IsDir() {
		all, err = control.Find(path)
	}
	for i := range all {
		all[i].Keys = tpm.Device{} // It decodes any TPM's keys, and touches none.
	}
	return all, err
}

// Stores inspects what [StoresAt] finds.
func Stores(path string, now time.Time) (findings []Finding, err error) {
	all, err := StoresAt(path)
	if err != nil || len(all) == 0 {
		return nil, err
	}
	k := sync.OnceValue(func() kubelet.Kubelet { return kubelet.Using(all[0].Dir) })
	for _, files := range all {
		f, err := inStore(files, now)
		if err != nil {
			return nil, err
		}
		switch {
		case f.Certificate == nil:
		case f.agentRuns():
			f.RenewedBy = byUs
		case files.Prefix == node.ClientPrefix && k().RotatesClient || files.Prefix == node.ServingPrefix && k().RotatesServing:
			f.RenewedBy = "the kubelet"
		case f.foreign:
			f.RenewedBy = "nobody known"
		default:
			f.RenewedBy = "nobody while no agent runs"
		}
		findings = append(findings, f)
	}
	if _, oneFile := store.Named(path); oneFile {
		return findings, nil
	}
	if own := filepath.Join(path, "kubelet.crt"); !disk.IsMissing(own) && k().PID != 0 && k().CertFile == "" && !k().RotatesServing {
		more, err := newSearch(now).file(own)
		if findings = append(findings, more...); err != nil {
			return nil, err
		}
	}
	return withKubelet(path, findings), nil
}

// Path inspects an agent's folder, a PEM file, a kubeconfig, or every one of those below a folder, but for hidden ones.
func Path(path string, now time.Time) ([]Finding, error) {
	findings, err := newSearch(now).path(path, true)
	if err == nil && len(findings) == 0 {
		f := Finding{Name: path, File: path}
		f.flag(Invalid, "the folder holds no certificate; name an agent's --cert-dir, or a file")
		f.judgeDisk(path)
		return []Finding{f}, nil
	}
	return findings, err
}

// SoonestFirst sorts findings. Of a CA that several files have it keeps one, from a kubeconfig only if there is no other.
func SoonestFirst(findings []Finding) []Finding {
	end := func(f Finding) time.Time { return cmp.Or(f.Certificate, new(Certificate)).NotAfter }
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Or(end(a).Compare(end(b)), cmp.Compare(len(a.Name)-len(a.File), len(b.Name)-len(b.File)))
	})
	seen := map[string]bool{}
	return slices.DeleteFunc(findings, func(f Finding) bool {
		key := f.File + "\n" + f.Name
		if c := f.Certificate; c != nil && c.CA {
			key = c.SHA256
		}
		defer func() { seen[key] = true }()
		return seen[key]
	})
}

type search struct {
	now   time.Time
	files int
	// leaves has those of each folder that has been asked whether it is kubeadm's.
	leaves map[string][]kubeadm.Leaf
}

func newSearch(now time.Time) *search { return &search{now: now, leaves: map[string][]kubeadm.Leaf{}} }

// path passes over a file that has no certificate, unless the user has named it.
func (s *search) path(path string, named bool) (findings []Finding, err error) {
	if s.files++; s.files > maxFiles {
		return nil, fmt.Errorf("there are over %d files to read; name a smaller folder", maxFiles)
	}
	stored, err := Stores(path, s.now)
	if len(stored) > 0 && !s.isKubeadms(path) || err != nil && (named || errors.Is(err, fs.ErrPermission)) {
		return stored, err
	}
	info, err := os.Lstat(path)
	if named {
		info, err = os.Stat(path)
	}
	if err == nil && !info.IsDir() {
		findings, err = s.file(path)
		switch {
		case named && err == nil && len(findings) == 0:
			return nil, fmt.Errorf("%s holds no certificate", path)
		case named || err == nil || errors.Is(err, fs.ErrPermission):
			return findings, err
		case claimsACertificate(path):
			damaged := Finding{Name: path, File: path, Loose: true}
			damaged.flag(Invalid, err.Error())
			return []Finding{damaged}, nil
		}
		return nil, nil
	}
	findings = stored
	entries, dirErr := os.ReadDir(path)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") && !isJudged(entry.Name(), stored) {
			more, err := s.path(filepath.Join(path, entry.Name()), false)
			if findings = append(findings, more...); err != nil {
				return nil, err
			}
		}
	}
	return findings, cmp.Or(err, dirErr)
}

// isKubeadms is true for kubeadm's folder and for its pki. Either may be a kubelet's --cert-dir too.
func (s *search) isKubeadms(path string) bool {
	path, _ = filepath.Abs(path)
	return len(s.leavesIn(path)) > 0 || filepath.Base(path) == "pki" && len(s.leavesIn(filepath.Dir(path))) > 0
}

func (s *search) leavesIn(dir string) []kubeadm.Leaf {
	if _, asked := s.leaves[dir]; !asked {
		s.leaves[dir] = kubeadm.Host{Dir: dir}.Leaves()
	}
	return s.leaves[dir]
}

// isJudged is true for a file that [Stores] has listed, or has left out as not in use.
func isJudged(name string, stored []Finding) bool {
	return slices.ContainsFunc(stored, func(f Finding) bool { return name == "kubelet.crt" || strings.HasPrefix(name, f.Name+"-") })
}

func claimsACertificate(path string) bool {
	text, _ := pemfile.ReadText(path)
	return strings.Contains(text, "BEGIN CERTIFICATE-") || strings.Contains(text, "certificate-data") || strings.HasSuffix(path, ".crt")
}

// file finds each CA of a bundle, and the leaf of a chain.
func (s *search) file(path string) (findings []Finding, err error) {
	if parts, isKubeconfig, err := kubeconfig.Certificates(path); isKubeconfig {
		return s.kubeconfig(path, parts, err)
	}
	contents, err := pemfile.LoadWith(tpm.Device{}, path)
	if err != nil || len(contents.Certificates) == 0 {
		return nil, err
	}
	if pair, err := contents.Pair(); err == nil {
		contents.Certificates = append([]*x509.Certificate{pair.Leaf}, chain.Intermediates(pair)...)
	}
	return s.certificates(path, path, contents.Certificates), nil
}

func (s *search) kubeconfig(path string, parts []kubeconfig.Part, err error) (findings []Finding, _ error) {
	for _, part := range parts {
		name := fmt.Sprintf("%s (%s)", path, part.Name)
		var more []Finding
		contents, problem := pemfile.ParseBundle(part.Data)
		if _, isStore := store.Named(part.File); isStore {
			more, problem = Stores(part.File, s.now)
		} else if part.File != "" {
			contents, problem = pemfile.LoadWith(tpm.Device{}, part.File)
			more = s.certificates(part.File, part.File, contents.Certificates)
		} else {
			more = s.certificates(name, path, contents.Certificates)
		}
		if errors.Is(problem, fs.ErrPermission) {
			return nil, problem
		} else if problem != nil {
			more = []Finding{{Name: name, File: path, Health: Invalid, Problems: []string{problem.Error()}, Loose: true}}
		}
		findings = append(findings, more...)
	}
	return findings, err
}

func (s *search) certificates(name, file string, certs []*x509.Certificate) (findings []Finding) {
	// Of a chain, only the leaf is listed. Its dates allow for the rest.
	shown := certs
	if i := slices.IndexFunc(certs, func(cert *x509.Certificate) bool { return !cert.IsCA && cert.Version > 1 }); i >= 0 {
		shown = []*x509.Certificate{chain.Effective(certs[i], certs)}
	}
	for _, cert := range shown {
		f := Finding{Name: name, File: file, Health: Valid, Loose: true, Certificate: describe(cert, jitter.Window{}, time.Time{})}
		due, c := f.Certificate.RotateAt, f.Certificate
		if window, isOurs := s.findRenewer(&f); isOurs {
			f.Certificate = describe(cert, window, time.Time{})
		} else {
			c.WindowStart, c.WindowEnd, c.RotateAt = time.Time{}, time.Time{}, time.Time{}
		}
		if f.judgeDates(s.now); f.Health == Valid && f.RenewedBy != byUs && chain.NearsItsEnd(cert) && !s.now.Before(due) {
			f.flag(Attention, "it ends soon")
		}
		findings = append(findings, f)
	}
	return findings
}

// findRenewer sets RenewedBy. If that is the agent, it returns the agent's window.
func (s *search) findRenewer(f *Finding) (_ jitter.Window, isOurs bool) {
	f.RenewedBy = "nobody known"
	file, _ := filepath.Abs(f.File)
	if filepath.Base(file) == "kubelet.crt" {
		f.RenewedBy = "nobody; run certrotor adopt"
	}
	for dir, up := filepath.Dir(file), 0; up < 3; dir, up = filepath.Dir(dir), up+1 {
		host, leaves := kubeadm.Host{Dir: dir}, s.leavesIn(dir)
		i := slices.IndexFunc(leaves, func(l kubeadm.Leaf) bool { return host.Path(l.File) == file })
		switch {
		case f.Certificate.CA && host.Path(kubeadm.CAFile) == file:
			f.RenewedBy = "nobody; certrotor rollover replaces it"
		case f.Certificate.CA && len(leaves) > 0:
			f.RenewedBy = "nobody"
		case i < 0:
			continue
		case !leaves[i].Renewable:
			f.RenewedBy = "nobody on this host; its CA is external"
		default:
			agent := store.Config{Dir: kubeadm.KubeletCertDir, Prefix: node.ClientPrefix}
			if report := control.ReadReport(agent); report != nil && disk.SamePath(dir, kubeadm.Dir) && kubeadm.IsAdopted() && control.Running(agent) {
				f.RenewedBy = byUs
				return report.Window(), true
			}
			f.RenewedBy = "nobody, but for kubeadm upgrade; run certrotor adopt"
		}
		break
	}
	return jitter.Window{}, false
}
