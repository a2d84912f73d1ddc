package kubeadm

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

const (
	// CASource is where an adopted host follows the cluster's CAs. kube-controller-manager copies ca.crt there.
	CASource = "configmap:kube-system/kube-root-ca.crt/ca.crt"
	// RolloverRecord is the ConfigMap in kube-system through which the hosts of a rollover keep step.
	RolloverRecord = "certrotor-rollover"

	// One of these two stands while our settings for the kubelet count. kubeadm reset deletes either.
	adoptedFile  = KubeletDir + "/certrotor-adopted"
	releasedFile = KubeletDir + "/certrotor-released"
	// wasEnabled, in adoptedFile, means that the agent had other work before.
	wasEnabled = "the service was enabled before\n"

	agentDropIn   = "/etc/systemd/system/certrotor.service.d/zz-adopt.conf"
	kubeletDropIn = "/etc/systemd/system/kubelet.service.d/90-certrotor.conf"
	bootstrapCopy = "/etc/certrotor/adopted.kubeconfig"
	settingsName  = "90-certrotor.conf"
	settingsHead  = "# Written by certrotor adopt.\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
)

// IsAdopted reports whether this host is adopted.
func IsAdopted() bool { return disk.Exists(adoptedFile) }

func kubeletStore(prefix string) store.Config {
	return store.Config{Dir: KubeletCertDir, Prefix: prefix}
}

// An Adoption hands this host's kubelet to the agent, or back.
type Adoption struct {
	Host
	// HostKey is nil, or the key that HostKeyName names. It needs Bootstrap, a kubeconfig.
	HostKey                crypto.Signer
	HostKeyName, Bootstrap string
	DryRun                 bool
	// Say tells of each step.
	Say func(format string, values ...any)
	// CheckAgent returns nil if the agent has started after this time, and all is well with it.
	CheckAgent func(since time.Time) error

	kubelet kubelet.Kubelet
	name    string
	conn    *kube.Conn
}

// A file is what to write. Without data it is deleted.
type file struct {
	path string
	data []byte
	mode os.FileMode
}

func textFile(path, format string, values ...any) file {
	return file{path, fmt.Appendf(nil, format, values...), 0o644}
}

func (f file) write() error {
	if f.data == nil {
		return disk.Writer{}.Remove(f.path)
	}
	return writeFile(f.path, f.data, f.mode)
}

// now returns the file as it is.
func (f file) now() file {
	if info, err := os.Stat(f.path); err == nil {
		f.mode = info.Mode().Perm()
	}
	f.data, _ = os.ReadFile(f.path)
	return f
}

func (f file) differs() bool {
	return !slices.Equal(f.data, f.now().data) || (f.data == nil) == disk.Exists(f.path)
}

// Adopt changes nothing on the host until every check has passed, and takes its changes back if the kubelet then does not work.
func (a *Adoption) Adopt(ctx context.Context) error {
	if err := a.checkHost(ctx); err != nil {
		return err
	}
	if err := a.checkCluster(ctx); err != nil {
		return err
	}
	forKubelet, err := a.kubeletFiles(ctx)
	if err != nil {
		return err
	}
	forAgent, err := a.agentFiles(ctx)
	if err != nil {
		return err
	}
	// Only flags that were given count on a second run, so that it keeps a host key.
	if IsAdopted() && a.HostKey == nil && disk.Exists(bootstrapCopy) && disk.Exists(agentDropIn) {
		forAgent = nil
	}
	changes := slices.DeleteFunc(slices.Concat(forKubelet, forAgent), func(f file) bool { return !f.differs() })
	restart := slices.ContainsFunc(forKubelet, file.differs) || a.kubelet.RotatesClient || a.kubelet.RotatesServing || a.kubelet.CertFile == ""
	if a.DryRun {
		return a.describe(changes, restart, "ask for a serving certificate, and start the agent")
	}
	started, fresh := time.Now(), map[string]store.Entry{}
	if restart || len(changes) > 0 {
		if fresh, err = a.obtain(ctx); err != nil {
			return err
		}
	}
	var before []file
	for _, f := range changes {
		before = append(before, f.now())
	}
	_, wasInactive := run(ctx, "systemctl", "is-active", "certrotor.service")
	if err = a.apply(ctx, changes, fresh, restart); err == nil {
		a.Say("Waiting for the kubelet and the agent.")
		err = persist(ctx, 2*time.Minute, func(ctx context.Context) error { return cmp.Or(a.checkKubelet(ctx, started), a.CheckAgent(started)) })
	}
	if err != nil && len(before) > 0 {
		return errors.Join(fmt.Errorf("%w; the host's settings are put back", err), a.revert(context.WithoutCancel(ctx), before, wasInactive != nil))
	} else if err == nil {
		a.Say("%s is adopted: the agent keeps its certificates and CAs.", a.name)
	}
	return err
}

func (a *Adoption) describe(changes []file, restart bool, more string) error {
	for _, f := range changes {
		a.Say("would %s %s", map[bool]string{true: "delete", false: "write"}[f.data == nil], f.path)
	}
	if restart {
		a.Say("would restart the kubelet")
	}
	a.Say("would %s", more)
	return nil
}

func (a *Adoption) checkHost(ctx context.Context) (err error) {
	if !disk.Exists(KubeletKubeconfig) || !disk.Exists(KubeletDir+"/config.yaml") {
		return errors.New("kubeadm has not set this host up: there is no " + KubeletKubeconfig + " or " + KubeletDir + "/config.yaml")
	}
	if _, err := run(ctx, "systemctl", "cat", "certrotor.service"); err != nil {
		return errors.New("there is no certrotor.service; install the package first")
	}
	if a.name, err = a.NodeName(); err != nil {
		return err
	}
	a.kubelet = kubelet.Using(KubeletCertDir)
	ours, ourCAs := kubeletStore(node.ServingPrefix).CurrentPath(), filepath.Join(KubeletCertDir, node.CAFile)
	switch k := a.kubelet; {
	case k.PID == 0:
		return errors.New("no kubelet runs with the folder " + KubeletCertDir + "; start it first")
	case len(k.CertificateFlags) > 0:
		return fmt.Errorf("the kubelet's flag --%s would beat the settings that adopt writes; remove it, and restart the kubelet", k.CertificateFlags[0])
	case k.CertFile != "" && k.CertFile != ours:
		return fmt.Errorf("the kubelet serves %s, which something else keeps; remove tlsCertFile from its settings first", k.CertFile)
	case !slices.Contains([]string{a.Path(CAFile), ourCAs}, k.Authentication.X509.ClientCAFile):
		return fmt.Errorf("the kubelet has client CAs of its own in %q, which adopt would replace", k.Authentication.X509.ClientCAFile)
	}
	return nil
}

func (a *Adoption) checkCluster(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	conn, err := kube.Open(asKubelet)
	if err != nil {
		return err
	}
	a.conn = conn.Patient(func(error) {})
	object, err := kube.Nodes().On(a.conn, "").Get(ctx, a.name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("the kubelet's credentials cannot read its Node: %w", err)
	}
	if v, err := version.ParseGeneric(object.Status.NodeInfo.KubeletVersion); err != nil || v.LessThan(version.MajorMinor(1, 30)) {
		return fmt.Errorf("the kubelet is %q, and takes drop-in settings only from 1.30", object.Status.NodeInfo.KubeletVersion)
	}
	found, err := kube.ConfigMaps().On(a.conn, metav1.NamespaceSystem).List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName("kube-root-ca.crt")})
	if err != nil || len(found.Items) != 1 {
		return errors.Join(errors.New("this node cannot read the cluster's CAs in kube-system/kube-root-ca.crt; install the chart, or apply deploy/ca-reader"), err)
	}
	published, _ := pemfile.ParseBundle([]byte(found.Items[0].Data["ca.crt"]))
	if pair, _ := pairIn(KubeletKubeconfig); pair == nil || !chain.EndsIn(pair, published.Certificates) {
		return errors.New("kube-system/kube-root-ca.crt lacks the CA of this node's client certificate, so the kubelet cannot take its client CAs from there")
	}
	return nil
}

// obtain proves that the cluster answers the agent, by getting the certificates in a folder of its own.
// With a host key it comes in as a host would whose certificate has expired.
func (a *Adoption) obtain(ctx context.Context) (map[string]store.Entry, error) {
	dir, err := os.MkdirTemp("", "certrotor-adopt")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	config := node.Config{Name: a.name, Dir: dir, Kubeconfig: KubeletKubeconfig, NoClient: true, Logger: slog.New(slog.DiscardHandler)}
	advice := "install the chart, whose approver's log says why"
	if a.HostKey != nil {
		config.Kubeconfig, config.NoClient, config.BootstrapKubeconfig, config.HostKey = filepath.Join(dir, "kubeconfig"), false, a.Bootstrap, a.HostKey
		advice = "see certrotor hosts list, and the approver's log"
	}
	trial, err := node.New(config)
	if err != nil {
		return nil, err
	}
	a.Say("Asking the cluster for a certificate.")
	asking, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	ready := make(chan error, 1)
	go func() { ready <- trial.Wait(asking); stop() }()
	if err := cmp.Or(trial.Run(asking), <-ready); err != nil {
		return nil, fmt.Errorf("nothing is changed, since the cluster gave %w; %s", err, advice)
	}
	fresh := map[string]store.Entry{}
	for _, prefix := range []string{node.ClientPrefix, node.ServingPrefix} {
		if state, _ := store.Read(store.Config{Dir: dir, Prefix: prefix}); state.Current != nil {
			fresh[prefix] = *state.Current
		}
	}
	return fresh, nil
}

func (a *Adoption) settingsFile() string {
	return filepath.Join(cmp.Or(a.kubelet.DropInDir, Dir+"/kubelet.conf.d"), settingsName)
}

// kubeletFiles are drop-ins, because kubeadm upgrade writes config.yaml anew.
func (a *Adoption) kubeletFiles(ctx context.Context) ([]file, error) {
	marker := file{path: adoptedFile, mode: 0o644}.now()
	if _, disabled := run(ctx, "systemctl", "is-enabled", "certrotor.service"); marker.data == nil {
		marker = textFile(adoptedFile, "Deleting this stops the agent.\n%s", map[bool]string{true: wasEnabled}[disabled == nil])
	}
	cas := file{path: filepath.Join(KubeletCertDir, node.CAFile), mode: 0o644}.now()
	if !IsAdopted() || cas.data == nil {
		own, err := kubeconfig.Read(KubeletKubeconfig)
		if err != nil {
			return nil, err
		}
		cas.data = own.CA
	}
	files := []file{
		marker, {path: releasedFile}, cas,
		textFile(a.settingsFile(), settingsHead+"rotateCertificates: false\nserverTLSBootstrap: false\ntlsCertFile: %[1]s\ntlsPrivateKeyFile: %[1]s\n"+
			"authentication: {x509: {clientCAFile: %[2]s}}\n", kubeletStore(node.ServingPrefix).CurrentPath(), cas.path),
		textFile(kubeletDropIn, "# Written by certrotor adopt. After kubeadm reset, the kubelet must start without its settings.\n[Service]\n"+
			"ExecStartPre=-/bin/sh -c 'test -e %s || test -e %s || rm -f \"%s\"; mkdir -p \"%s\"'\n",
			adoptedFile, releasedFile, a.settingsFile(), filepath.Dir(a.settingsFile())),
	}
	if a.kubelet.DropInDir != "" {
		return files, nil
	}
	// The unit names Debian's file for extra flags, or that of the RPMs.
	shown, _ := run(ctx, "systemctl", "show", "--property", "EnvironmentFiles,ExecStart", "kubelet.service")
	path := regexp.MustCompile(`/etc/(default|sysconfig)/kubelet\b`).FindString(shown)
	if path == "" || !strings.Contains(shown, "$KUBELET_EXTRA_ARGS") {
		return nil, errors.New("the kubelet's unit takes no KUBELET_EXTRA_ARGS from /etc/default/kubelet or /etc/sysconfig/kubelet; give the kubelet a --config-dir")
	}
	flags := file{path: path, mode: 0o644}.now()
	text, err := withExtraArg(string(flags.data), "--config-dir="+filepath.Dir(a.settingsFile()))
	if flags.data = []byte(text); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return append(files, flags), nil
}

// withExtraArg adds a flag to the last KUBELET_EXTRA_ARGS in a file of variables.
func withExtraArg(text, arg string) (string, error) {
	all := regexp.MustCompile(`(?m)^[ \t]*KUBELET_EXTRA_ARGS[ \t]*=[ \t]*["']?`).FindAllStringIndex(text, -1)
	switch {
	case strings.Contains(text, arg) && !regexp.MustCompile(`(?m)^\s*[#;].*--config-dir`).MatchString(text):
		return text, nil
	case strings.Contains(text, "\x00"):
		return "", errors.New("it is not text")
	case len(all) == 0:
		return strings.TrimLeft(strings.TrimRight(text, "\n")+"\n", "\n") + "KUBELET_EXTRA_ARGS=" + arg + "\n", nil
	}
	at := all[len(all)-1][1]
	return text[:at] + arg + " " + text[at:], nil
}

func (a *Adoption) agentFiles(ctx context.Context) (files []file, err error) {
	variables := map[string]string{"KUBEADM": a.Kubeadm, "NODE_NAME": a.name}
	var more string
	if a.HostKey != nil {
		shared, err := kubeconfig.Read(a.Bootstrap)
		if err != nil {
			return nil, err
		}
		shared.Cluster.CertificateAuthority, shared.Cluster.CertificateAuthorityData = "", shared.CA
		data, err := kubeconfig.Encode(shared.Cluster, shared.User)
		if err != nil {
			return nil, err
		}
		files, variables["HOST_KEY"], variables["BOOTSTRAP_KUBECONFIG"] = append(files, file{bootstrapCopy, data, 0o600}), a.HostKeyName, bootstrapCopy
		if more = "ProtectHome=read-only\n"; strings.HasPrefix(a.HostKeyName, "tpm") {
			more = "SupplementaryGroups=tss\n"
		}
	}
	for _, name := range []string{"KUBEADM", "NODE_NAME", "HOST_KEY", "BOOTSTRAP_KUBECONFIG"} {
		if value := variables[name]; value != "" {
			more += fmt.Sprintf("Environment=%s\n", strings.ReplaceAll(fmt.Sprintf("%q", "CERTROTOR_"+name+"="+value), "%", "%%"))
		}
	}
	files = append(files, textFile(agentDropIn, "# Written by certrotor adopt.\n[Unit]\nConditionPathExists=%s\n[Service]\nUser=root\nRestart=on-failure\n"+
		"ReadOnlyPaths=\nReadWritePaths=%s\n# kubeadm looks at the host's routes.\nRestrictAddressFamilies=AF_NETLINK\n%s", adoptedFile, a.Dir, more))
	// A host that joined after a rollover must also show the old pods a chain that they trust.
	if admin, err := kube.Open(a.Admin); err == nil && !disk.Exists(a.Path(CrossFile)) {
		defer admin.CloseIdle()
		if record, err := kube.ConfigMaps().On(admin, metav1.NamespaceSystem).Get(ctx, RolloverRecord, metav1.GetOptions{}); err == nil && record.Data["cross.crt"] != "" {
			files = append(files, textFile(a.Path(CrossFile), "%s", record.Data["cross.crt"]))
		}
	}
	return files, nil
}

func (a *Adoption) apply(ctx context.Context, changes []file, fresh map[string]store.Entry, restart bool) error {
	if _, err := run(ctx, "systemctl", "stop", "certrotor.service"); err != nil {
		return err
	}
	for prefix, entry := range fresh {
		files, err := store.Open(kubeletStore(prefix))
		if err != nil {
			return err
		}
		if err := errors.Join(files.Save(entry), files.Close()); err != nil {
			return err
		}
	}
	if err := a.write(ctx, changes); err != nil {
		return err
	}
	if restart {
		a.Say("Restarting the kubelet. Its pods keep running.")
		if err := restartKubelet(ctx, "restart"); err != nil {
			return err
		}
	}
	_, err := run(ctx, "systemctl", "enable", "--now", "certrotor.service")
	return err
}

func (a *Adoption) write(ctx context.Context, files []file) error {
	for _, f := range files {
		if err := f.write(); err != nil {
			return err
		}
	}
	_, err := run(ctx, "systemctl", "daemon-reload")
	return err
}

func (a *Adoption) revert(ctx context.Context, before []file, stopAgent bool) error {
	_, stopErr := run(ctx, "systemctl", "stop", "certrotor.service")
	writeErr := a.write(ctx, before)
	_, kubeletErr := run(ctx, "systemctl", "restart", "kubelet.service")
	_, agentErr := run(ctx, "systemctl", map[bool]string{true: "disable", false: "start"}[stopAgent], "certrotor.service")
	return errors.Join(stopErr, writeErr, kubeletErr, agentErr)
}

// checkKubelet wants the stored serving certificate in a handshake, and a heartbeat that was sent after a time.
func (a *Adoption) checkKubelet(ctx context.Context, since time.Time) error {
	state, err := store.Read(kubeletStore(node.ServingPrefix))
	if state.Current == nil {
		return errors.Join(errors.New("the kubelet has no serving certificate"), err)
	}
	if err := checkKubeletShows(ctx, state.Current.Pair); err != nil {
		return err
	}
	if info, err := os.Stat(loadedFile); err == nil && info.ModTime().After(since) {
		since = info.ModTime()
	}
	lease, err := kube.Leases().On(a.conn, "kube-node-lease").Get(ctx, a.name, metav1.GetOptions{})
	if err == nil && (lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Time.Before(since)) {
		err = errors.New("the kubelet has sent the API server no heartbeat")
	}
	return err
}

// Undo has the kubelet rotate both certificates by itself. It carries on from the agent's files,
// since a return to its self-signed certificate would fail an API server that verifies kubelets.
func (a *Adoption) Undo(ctx context.Context) error {
	marker, _ := os.ReadFile(adoptedFile)
	if marker == nil && !disk.Exists(agentDropIn) {
		a.Say("This host is not adopted.")
		return nil
	}
	a.kubelet = kubelet.Using(KubeletCertDir)
	// The agent's drop-in goes last, so that a run which is cut short can be repeated.
	changes, last := []file{{path: adoptedFile}}, []file{{path: bootstrapCopy}, {path: agentDropIn}}
	isJoined := disk.Exists(KubeletKubeconfig) && (marker != nil || disk.Exists(releasedFile))
	if isJoined {
		changes = append([]file{
			textFile(releasedFile, "The kubelet rotates its own certificates.\n"),
			textFile(a.settingsFile(), settingsHead+"rotateCertificates: true\nserverTLSBootstrap: true\ntlsCertFile: \"\"\ntlsPrivateKeyFile: \"\"\n"),
		}, changes...)
	}
	if a.DryRun {
		return a.describe(slices.DeleteFunc(slices.Concat(changes, last), func(f file) bool { return !f.differs() }), isJoined, "stop the agent")
	}
	hadKey := disk.Exists(bootstrapCopy)
	if _, err := run(ctx, "systemctl", "disable", "--now", "certrotor.service"); err != nil {
		return err
	}
	if err := a.write(ctx, changes); err != nil {
		return err
	} else if !isJoined {
		return a.write(ctx, last)
	}
	if _, err := run(ctx, "systemctl", "restart", "kubelet.service"); err != nil {
		return err
	}
	if err := persist(ctx, time.Minute, func(ctx context.Context) error {
		if k := kubelet.Using(KubeletCertDir); k.PID == 0 || !k.RotatesClient || !k.RotatesServing {
			return errors.New("no kubelet runs that rotates both certificates")
		}
		_, err := chain.Served(ctx, a.kubelet.Endpoint())
		return err
	}); err != nil {
		return fmt.Errorf("the kubelet does not work: %w", err)
	}
	if err := a.write(ctx, last); err != nil {
		return err
	}
	if err := a.dropReport(ctx); err != nil {
		a.Say("The agent's last report is still on the Node: %v", err)
	}
	a.Say("The kubelet rotates its own certificates again. It needs the approver for the serving one.")
	if hadKey {
		a.Say("A kubelet cannot prove a host key, so delete the pin: certrotor hosts remove NAME --force")
	}
	if a.IsControlPlane() {
		a.Say("Nobody renews the control plane's certificates on this host now.")
	}
	if strings.Contains(string(marker), wasEnabled) {
		a.Say("The agent is stopped. If it has other work here, run: systemctl enable --now certrotor")
	}
	return nil
}

func (a *Adoption) dropReport(ctx context.Context) error {
	name, nameErr := a.NodeName()
	conn, err := kube.Open(asKubelet)
	if err := cmp.Or(nameErr, err); err != nil {
		return err
	}
	return fleet.DropReport(ctx, conn, name)
}

func asKubelet() (*rest.Config, error) { return kubeconfig.Find(KubeletKubeconfig, "") }
