package kubeadm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

// A Component is one of the control plane's static pods.
type Component string

// The components.
const (
	Etcd              Component = "etcd"
	APIServer         Component = "kube-apiserver"
	ControllerManager Component = "kube-controller-manager"
	Scheduler         Component = "kube-scheduler"
)

const (
	// filesAnnotation has a digest of the files that a pod reads only at its start. A kubelet
	// restarts a static pod whose manifest changes, so setting it restarts the pod just once.
	filesAnnotation = "certrotor.io/files"
	// podPatience is kubeadm's own limit for a component to come up. It must stay below turnLasts.
	podPatience = 4 * time.Minute
	// kubeletPatience is twice what an API server takes to stop and start.
	kubeletPatience = 90 * time.Second
)

// A Pod is a component's manifest.
type Pod struct {
	Component Component
	text      string
	object    corev1.Pod
}

func (c Component) manifest() string { return "manifests/" + string(c) + ".yaml" }

// ReadPod reads a component's manifest.
func (h Host) ReadPod(c Component) (Pod, error) {
	text, err := pemfile.ReadText(h.Path(c.manifest()))
	if err != nil {
		return Pod{}, err
	}
	return parsePod(c, text)
}

func parsePod(c Component, text string) (Pod, error) {
	p := Pod{Component: c, text: text}
	if err := yaml.Unmarshal([]byte(text), &p.object); err != nil || len(p.object.Spec.Containers) == 0 {
		return p, fmt.Errorf("%s is not a pod's manifest", c.manifest())
	}
	return p, nil
}

// Flag returns the last value of a flag, or "".
func (p Pod) Flag(name string) (value string) {
	container := p.object.Spec.Containers[0]
	for _, arg := range append(container.Command, container.Args...) {
		if rest, found := strings.CutPrefix(arg, "--"+name+"="); found {
			value = rest
		}
	}
	return value
}

// Address is where the component serves TLS.
func (p Pod) Address() string {
	host := p.Flag("bind-address")
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = cmp.Or(p.Flag("advertise-address"), "127.0.0.1")
	}
	return net.JoinHostPort(host, cmp.Or(p.Flag("secure-port"), map[Component]string{APIServer: "6443", ControllerManager: "10257", Scheduler: "10259"}[p.Component]))
}

// servedAt returns the address at which the pod shows each of its serving certificates, by the certificate's file.
func (p Pod) servedAt() map[string]string {
	first := func(flag string) string {
		text, _, _ := strings.Cut(p.Flag(flag), ",")
		parsed, _ := url.Parse(text)
		return cmp.Or(parsed, new(url.URL)).Host
	}
	switch p.Component {
	case APIServer:
		return map[string]string{"pki/apiserver.crt": p.Address()}
	case Etcd:
		return map[string]string{"pki/etcd/server.crt": first("listen-client-urls"), "pki/etcd/peer.crt": first("listen-peer-urls")}
	}
	return nil
}

// readOnce lists the files that a component needs a restart for.
func (c Component) readOnce() []string {
	return map[Component][]string{
		APIServer:         {"pki/apiserver-kubelet-client.crt", "pki/apiserver-etcd-client.crt", "pki/front-proxy-client.crt"},
		ControllerManager: {"controller-manager.conf", CAFile},
		Scheduler:         {"scheduler.conf"},
	}[c]
}

func (h Host) digest(p Pod, more ...string) string {
	sum := sha256.New()
	for _, file := range append(p.Component.readOnce(), more...) {
		data, _ := os.ReadFile(h.Path(file))
		sum.Write(data)
	}
	kubeletCAs, _ := os.ReadFile(p.Flag("kubelet-certificate-authority"))
	sum.Write(kubeletCAs)
	return fmt.Sprintf("sha256-%.8x", sum.Sum(nil))
}

// withAnnotation edits the text, so that the rest of the manifest stays as a person or kubeadm wrote it.
func (p Pod) withAnnotation(value string) (Pod, error) {
	line := "    " + filesAnnotation + ": " + value + "\n"
	for _, edit := range [][2]string{
		{`(?m)^ +` + filesAnnotation + `:.*\n`, line}, {`(?m)^  annotations:[ \r]*\n`, "${0}" + line}, {`(?m)^metadata:[ \r]*\n`, "${0}  annotations:\n" + line},
	} {
		if place := regexp.MustCompile(edit[0]); place.MatchString(p.text) {
			if edited, err := parsePod(p.Component, place.ReplaceAllString(p.text, edit[1])); err == nil && edited.object.Annotations[filesAnnotation] == value {
				return edited, nil
			}
			break
		}
	}
	return p, fmt.Errorf("cannot add an annotation to %s; lay its metadata out as kubeadm does", p.Component.manifest())
}

// SetFlags replaces the values of flags that a component has.
func (h Host) SetFlags(c Component, values map[string]string) error {
	p, err := h.ReadPod(c)
	if err != nil {
		return err
	}
	for name, value := range values {
		p.text = strings.ReplaceAll(p.text, "--"+name+"="+p.Flag(name), "--"+name+"="+value)
	}
	return h.Write(c.manifest(), []byte(p.text), 0o600)
}

// Restart restarts each component, unless it has been restarted for the files that it would read now.
// It returns once they work.
func (h Host) Restart(ctx context.Context, components ...Component) error {
	for _, c := range components {
		if err := h.startRestart(c); err != nil {
			return err
		}
	}
	for _, c := range components {
		if err := h.Await(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

func (h Host) startRestart(c Component, alsoFor ...string) error {
	p, err := h.ReadPod(c)
	if err != nil || p.object.Annotations[filesAnnotation] == h.digest(p, alsoFor...) {
		return err
	}
	if p, err = p.withAnnotation(h.digest(p, alsoFor...)); err != nil {
		return err
	}
	h.Log.Info("restarting", "pod", c)
	return h.Write(c.manifest(), []byte(p.text), 0o600)
}

// persist calls try every second or so, until it succeeds or limit has passed.
func persist(ctx context.Context, limit time.Duration, try func(context.Context) error) error {
	return retry.Loop{Backoff: jitter.Backoff{Min: 500 * time.Millisecond, Max: time.Second}}.For(ctx, limit, 10*time.Second, try)
}

// awaitPod restarts the kubelet once if the API stays away. A kubelet that has not reached the API since its own
// start unmounts no volume, so it never finishes with the old pod of a manifest (kubernetes/kubernetes#126711).
func (h Host) awaitPod(ctx context.Context, c Component, works func(context.Context) error) error {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= kubeletPatience {
		return persist(ctx, kubeletPatience, works) // A caller's short deadline says nothing of the kubelet.
	}
	err := persist(ctx, kubeletPatience, works)
	if err == nil || ctx.Err() != nil {
		return err
	}
	var restartErr error
	if !h.isServing(ctx) {
		h.Log.Info("restarting the kubelet, since the pod is not up", "pod", c)
		restartErr = restartKubelet(ctx, "try-restart")
	}
	if err := persist(ctx, podPatience-kubeletPatience, works); err != nil {
		return errors.Join(err, restartErr)
	}
	return nil
}

// Await returns once the pod of the present manifest runs, shows its certificates, and is healthy. It is not for etcd.
func (h Host) Await(ctx context.Context, c Component) error {
	p, podErr := h.ReadPod(c)
	conn, err := kube.Open(h.Admin)
	if err := cmp.Or(podErr, err); err != nil {
		return err
	}
	defer conn.CloseIdle()
	if err := h.awaitPod(ctx, c, func(ctx context.Context) error {
		name, err := h.NodeName()
		if err != nil {
			return err
		}
		mirror, err := kube.Pods().On(conn, metav1.NamespaceSystem).Get(ctx, string(c)+"-"+name, metav1.GetOptions{})
		switch {
		case err != nil:
			return err
		case mirror.Annotations[filesAnnotation] != p.object.Annotations[filesAnnotation]:
			return errors.New("the kubelet has not restarted it")
		case !hasTakenOver(os.DirFS(KubeletDir), p.object.Spec.Containers[0].Name, mirror):
			return errors.New("its new pod has not started, or its old pod still runs")
		}
		return cmp.Or(h.checkServed(ctx, p), h.checkHealth(ctx, p, conn))
	}); err != nil {
		return fmt.Errorf("%s does not work: %w", c, err)
	}
	return nil
}

// hasTakenOver tells that no earlier pod answers at the mirror pod's port. A kubelet that has just started makes the new
// mirror pod before it ends the old pod, and deletes that pod's folder after. A folder may be left behind, so
// a started container that has run for 10 s counts too: one that finds its port taken exits.
func hasTakenOver(kubeletDir fs.FS, container string, mirror *corev1.Pod) bool {
	folder := func(uid string) string { return "pods/" + uid + "/containers/" + container }
	folders, _ := fs.Glob(kubeletDir, folder("*"))
	own := folder(mirror.Annotations[corev1.MirrorPodAnnotationKey])
	switch {
	case slices.Equal(folders, []string{own}):
		return true
	case len(folders) > 0 && !slices.Contains(folders, own):
		return false // Only other pods have run, so the mirror pod's status may be stale.
	}
	return slices.ContainsFunc(mirror.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.Name == container && s.Started != nil && *s.Started && s.State.Running != nil && time.Since(s.State.Running.StartedAt.Time) >= 10*time.Second
	})
}

var errStale = errors.New("it shows another certificate")

// checkServed compares by a handshake what the pod shows with the files.
func (h Host) checkServed(ctx context.Context, p Pod) error {
	for file, address := range p.servedAt() {
		stored, storedErr := pemfile.Load(h.Path(file))
		served, err := chain.Served(ctx, address)
		if err := cmp.Or(storedErr, err); err != nil {
			return err
		}
		if len(served) != len(stored.Certificates) || !served[0].Equal(stored.Certificates[0]) {
			return fmt.Errorf("%w than %s", errStale, file)
		}
	}
	return nil
}

func (h Host) checkHealth(ctx context.Context, p Pod, conn *kube.Conn) error {
	if p.Component == APIServer {
		return conn.Get(ctx, "readyz")
	}
	// The other two make up a certificate at their start, and tell anyone of their health.
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+p.Address()+"/healthz", nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	if _ = response.Body.Close(); response.StatusCode != http.StatusOK {
		return fmt.Errorf("its /healthz gives %s", response.Status)
	}
	return nil
}
