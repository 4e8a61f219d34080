package hostsetup

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/config"
)

// useConfiguredKeys replaces the generated API keys with those that the settings name, so that
// several control hosts can share them.
func useConfiguredKeys(s *stack.Stack, ids *stack.Identity, conf config.Scheduler) (err error) {
	drawn := *ids
	if conf.BootstrapKeyFile != "" {
		if ids.APIKey, err = apikey.Read(conf.BootstrapKeyFile); err != nil {
			return fmt.Errorf("scheduler.bootstrap_key_file: %w", err)
		}
	}
	if conf.PlatformKeyFile != "" {
		if ids.PlatformKey, err = apikey.Read(conf.PlatformKeyFile); err != nil {
			return fmt.Errorf("scheduler.platform_key_file: %w", err)
		}
	}
	if ids.APIKey == ids.PlatformKey {
		return errors.New("scheduler.bootstrap_key_file and platform_key_file must hold different keys")
	}
	if *ids == drawn {
		return nil
	}
	return s.WriteIdentity(*ids)
}

// writeAPICredentials writes the keys and certificates of the scheduler and the edge, and
// client.env.
func writeAPICredentials(s *stack.Stack, all *config.Config, ids stack.Identity, apiAddress string) error {
	conf := &all.Scheduler
	forScheduler := ids.ReadableBy(stack.Scheduler)
	conf.BootstrapKeyFile, conf.PlatformKeyFile = s.PrivatePath(stack.Scheduler, "api.key"), s.PrivatePath(stack.Scheduler, "platform.key")
	if err := errors.Join(
		stack.WriteFile(conf.BootstrapKeyFile, []byte(ids.APIKey+"\n"), forScheduler),
		stack.WriteFile(conf.PlatformKeyFile, []byte(ids.PlatformKey+"\n"), forScheduler),
	); err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(conf.Listen)
	if err != nil {
		return err
	}
	ip := net.ParseIP(host)
	secure := conf.TLS.CertFile != "" || (host != "localhost" && !ip.IsLoopback())
	if host == "" || ip.IsUnspecified() {
		host = "127.0.0.1"
	}

	env, edgeCAFile := "COPPICE_API_KEY="+ids.APIKey+"\n", all.Edge.APICAFile
	if secure {
		pair, trusted, err := APICertificate(s, conf.TLS, host, apiAddress, all.Edge.APIAddress)
		if err != nil {
			return err
		}
		if host, err = certifiedName(pair, host); err != nil {
			return fmt.Errorf("scheduler.tls: %w", err)
		}
		conf.TLS = config.TLS{CertFile: s.PrivatePath(stack.Scheduler, "cert.pem"), KeyFile: s.PrivatePath(stack.Scheduler, "key.pem")}
		// Unlike a path in the data directory, this one never needs quoting in a shell.
		caFile := s.RuntimePath("ca.pem")
		all.Edge.APICAFile = caFile
		env += "COPPICE_CA_FILE=" + caFile + "\n"
		if err := errors.Join(
			stack.WriteFile(conf.TLS.CertFile, pair.Cert, forScheduler),
			stack.WriteFile(conf.TLS.KeyFile, pair.Key, forScheduler),
			stack.WriteFile(caFile, trusted, stack.Owner{Mode: 0o644}),
		); err != nil {
			return err
		}
	}
	all.Edge.APIAddress = cmp.Or(all.Edge.APIAddress, net.JoinHostPort(host, port))
	if edgeCAFile != "" {
		roots, err := os.ReadFile(edgeCAFile)
		if err != nil {
			return fmt.Errorf("edge.api_ca_file: %w", err)
		}
		all.Edge.APICAFile = s.PrivatePath(stack.Edge, "api-ca.pem")
		if err := stack.WriteFile(all.Edge.APICAFile, onlyCertificates(roots), ids.ReadableBy(stack.Edge)); err != nil {
			return err
		}
	}
	edgeEnv, err := writeEdgeCredentials(s, &all.Edge, ids)
	if err != nil {
		return err
	}
	// Without sudo these are zero, and the file is root's.
	user, _ := strconv.Atoi(os.Getenv("SUDO_UID"))
	group, _ := strconv.Atoi(os.Getenv("SUDO_GID"))
	env = "COPPICE_ADDR=" + cmp.Or(apiAddress, net.JoinHostPort(host, port)) + "\n" + env + edgeEnv
	return stack.WriteFile(s.DataPath("client.env"), []byte(env), stack.Owner{User: user, Group: group, Mode: 0o600})
}

// writeEdgeCredentials writes the edge's key and certificate, and returns its lines for
// client.env.
func writeEdgeCredentials(s *stack.Stack, conf *config.Edge, ids stack.Identity) (string, error) {
	forEdge := ids.ReadableBy(stack.Edge)
	conf.APIKeyFile, conf.StateDir = s.PrivatePath(stack.Edge, "api.key"), s.StateDir(stack.Edge)
	err := stack.WriteFile(conf.APIKeyFile, []byte(ids.PlatformKey+"\n"), forEdge)

	_, port, _ := net.SplitHostPort(conf.Listen)
	if conf.BehindTLS && conf.Domain == "" {
		return "", errors.New("edge.behind_tls needs edge.domain, at which the proxy is reached")
	}
	// Browsers and curl resolve every subdomain of localhost to loopback.
	address := cmp.Or(conf.Domain, stack.LocalAddress(conf.Listen))
	conf.Domain = cmp.Or(conf.Domain, "localhost:"+port)
	if conf.TLS.CertFile != "" {
		pair, err := readPair(conf.TLS.CertFile, conf.TLS.KeyFile)
		if err != nil {
			return "", fmt.Errorf("edge.tls: %w", err)
		}
		conf.TLS = config.TLS{CertFile: s.PrivatePath(stack.Edge, "cert.pem"), KeyFile: s.PrivatePath(stack.Edge, "key.pem")}
		if err := errors.Join(stack.WriteFile(conf.TLS.CertFile, pair.Cert, forEdge), stack.WriteFile(conf.TLS.KeyFile, pair.Key, forEdge)); err != nil {
			return "", err
		}
	}
	// E2B's SDKs use E2B's hosted service for any address that is not set, so all are set.
	return fmt.Sprintf("COPPICE_EDGE_URL=%[1]s://%[3]s\nE2B_API_URL=%[1]s://%[2]s\nE2B_SANDBOX_URL=%[1]s://%[2]s\nE2B_VOLUME_API_URL=%[1]s://%[2]s\nE2B_DOMAIN=%[3]s\nE2B_API_KEY=%[4]s\n",
		conf.Scheme(), address, conf.Domain, apikey.ForE2B(ids.APIKey)), err
}
